# A daemon that changes the templates of Nomad tasks, in addition to nomad-read. It cannot publish an edit.

# Ask this host's client where its tasks' folders are.
agent { policy = "read" }
# Signal and restart tasks. A rule for one namespace replaces this one there, so it needs both capabilities too.
namespace "*" { capabilities = ["read-job", "alloc-lifecycle"] }
# Read each task's own variables for its templates.
namespace "*" { capabilities = ["read-job"] variables { path "nomad/jobs*" { capabilities = ["read", "list"] } } }
# Read the edits, take turns, and report what each allocation has.
namespace "*" { capabilities = ["read-job"] variables { path "consul-reconciler/edits/*" { capabilities = ["read", "list"] } } }
namespace "*" { capabilities = ["read-job"] variables { path "consul-reconciler/rollouts/*" { capabilities = ["read", "write"] } } }
namespace "*" { capabilities = ["read-job"] variables { path "consul-reconciler/clients/*" { capabilities = ["read", "write"] } } }
