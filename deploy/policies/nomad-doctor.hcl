# Nomad policy for `doctor`'s check of drain_on_shutdown, in addition to nomad-read.hcl or nomad-drain.hcl.

# The client's configuration. It also shows the agent's log, so leave it out of the daemon's own token.
agent { policy = "read" }
