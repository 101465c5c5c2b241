# Consul policy for a host outside Nomad that has declared jobs: `run --no-nomad --jobs DIR`.
# A host that Nomad also uses needs consul-node.hcl instead, which covers all of this.
# For a token that serves one host, write agent "NAME" and node "NAME" in place of the first two prefixes.

# The name, datacenter and address of the agent's node.
agent_prefix "" { policy = "read" }

# This node in the catalog, and its health.
node_prefix "" { policy = "read" }

# Every entry of this node, so that none that a job file once declared is overlooked.
service_prefix "" { policy = "read" }

# One rule for each declared service: its registration, its removal and the results of its script checks.
# Keep the rule until the service has been removed.
service "web" { policy = "write" }

# And one for each sidecar.
service "web-sidecar-proxy" { policy = "write" }

# The switch that pauses removals.
key "consul-reconciler/paused" { policy = "read" }
