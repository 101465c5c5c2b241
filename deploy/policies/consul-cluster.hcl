# Consul policy for cluster scope: `run` and `sync` with `--scope cluster`. `sync` does without the last two rules.

# The datacenter of the agent that it speaks to.
agent_prefix "" { policy = "read" }

# Every node in the catalog, and its health. Write is not needed: it would allow deleting nodes.
node_prefix "" { policy = "read" }

# The entries, and their removal from the catalog.
service_prefix "" { policy = "write" }

# The switch that pauses removals.
key "consul-reconciler/paused" { policy = "read" }

# The session of the replica that acts.
session_prefix "" { policy = "write" }

# The lock that this session holds.
key_prefix "consul-reconciler/leader/" { policy = "write" }
