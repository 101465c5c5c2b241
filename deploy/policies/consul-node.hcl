# Consul policy for node scope: `run`, `sync`, `startup`, `shutdown`, `drain` and `remove`.
# For a token that serves one host, write agent "NAME" and node "NAME" in place of the first two prefixes.

# The name and datacenter of the agent's node.
agent_prefix "" { policy = "read" }

# This node in the catalog, and its health. Write is not needed: it would allow deleting the node.
node_prefix "" { policy = "read" }

# The entries, and their removal from the agent and the catalog.
service_prefix "" { policy = "write" }

# The switch that pauses removals.
key "consul-reconciler/paused" { policy = "read" }
