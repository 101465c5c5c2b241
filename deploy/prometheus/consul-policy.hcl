# Consul policy for Prometheus, to find the daemons.

# The datacenter of the agent that it speaks to.
agent_prefix "" { policy = "read" }

# The daemons, and the nodes that they run on.
service "consul-reconciler" { policy = "read" }
node_prefix "" { policy = "read" }
