# Templates of declared jobs, in addition to nomad-read. Repeat the namespace rules for each namespace in use.
# A rule for one namespace replaces the "*" rule there, so each repeats read-job.

# Ask this host's client where its tasks' folders are.
agent { policy = "read" }
# Signal and restart tasks of the nomad driver.
namespace "default" { capabilities = ["read-job", "alloc-lifecycle"] }
# Read variables, and see them change. Narrow the path to what the templates use.
namespace "default" { capabilities = ["read-job"] variables { path "*" { capabilities = ["read", "list"] } } }
