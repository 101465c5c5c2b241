# Consul policy for `identities`. Whoever can issue tokens can do anything: give it to the deployment, never the daemon.

# The name and datacenter of the agent's node, which mark its tokens.
agent_prefix "" { policy = "read" }

# Listing, issuing and revoking tokens.
acl = "write"
