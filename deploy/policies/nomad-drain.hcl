# Nomad policy for `drain` and `restore_eligibility`, in place of nomad-read.hcl.

# Starting a drain, and marking the node eligible. Nomad cannot narrow this: it covers every node of the region.
node { policy = "write" }

# Allocations and their jobs. A rule for one namespace replaces this one there, so it needs read-job too.
namespace "*" { capabilities = ["read-job"] }
