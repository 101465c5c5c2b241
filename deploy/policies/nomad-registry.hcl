# Nomad policy for --sweep-nomad-registry, in addition to nomad-read.hcl. Nomad accepts it from 1.11.2.

# Deleting records from Nomad's own registry. A rule for one namespace replaces this one there.
namespace "*" { capabilities = ["read-job", "delete-service-registration"] }
