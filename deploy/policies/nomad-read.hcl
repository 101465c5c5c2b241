# Nomad policy for `plan` and for removals, in either scope. It can change nothing.

# Which client runs on which Consul node, and whether it is up.
node { policy = "read" }

# Allocations and their jobs. A rule for one namespace replaces this one there, so it needs read-job too.
namespace "*" { capabilities = ["read-job"] }
