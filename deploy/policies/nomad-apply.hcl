# `apply`, for operators and the deployment pipeline. To narrow it, name a namespace in the first three rules.

# Nomad compares a file with the running job only for a token that may submit it.
namespace "*" { capabilities = ["read-job", "submit-job"] }
# Publish an edit, and delete the job's records on --remove.
namespace "*" { capabilities = ["read-job"] variables { path "consul-reconciler/edits/*" { capabilities = ["read", "write", "destroy"] } } }
namespace "*" { capabilities = ["read-job"] variables { path "consul-reconciler/rollouts/*" { capabilities = ["read", "destroy"] } } }
# What each allocation has. These variables are in the namespace "default".
namespace "*" { capabilities = ["read-job"] variables { path "consul-reconciler/clients/*" { capabilities = ["read"] } } }
