# Nomad policy for --sweep-nomad-registry before Nomad 1.11.2, in addition to nomad-read.hcl.

# Those releases have no narrower right for deleting a record. It also lets the token run or stop any job, so give it
# to a single `sync` with a short-lived token, and not to the daemon.
namespace "*" { capabilities = ["read-job", "submit-job"] }
