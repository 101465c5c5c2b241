# Consul policy for the agents of this stack: Consul's own, and Nomad's.
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" }
