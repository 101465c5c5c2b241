# Consul policy for `plan` and `explain`, in either scope. It can change nothing.

# The name and datacenter of the agent's node.
agent_prefix "" { policy = "read" }

# Nodes in the catalog, and their health.
node_prefix "" { policy = "read" }

# The entries.
service_prefix "" { policy = "read" }

# The switch that pauses removals.
key "consul-reconciler/paused" { policy = "read" }
