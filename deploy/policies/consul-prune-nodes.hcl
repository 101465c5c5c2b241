# Consul policy for `--prune-nodes`, in addition to consul-cluster.hcl.

# Deleting a dead node from the catalog.
node_prefix "" { policy = "write" }

# Taking it out of the member list. Consul has no narrower right: this one can also remove a server from Raft.
operator = "write"
