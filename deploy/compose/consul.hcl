node_name            = "host1"
data_dir             = "/consul/data"
server               = true
bootstrap            = true
ui                   = true
bind_addr            = "127.0.0.1"
client_addr          = "0.0.0.0"
disable_update_check = true
primary_datacenter   = "dc1"

# By default a server that was off for a week refuses to start, lest it disturb its peers. This one has none.
server_rejoin_age_max = "87600h"

performance {
  raft_multiplier = 1
}

acl {
  enabled                  = true
  default_policy           = "deny"
  enable_token_persistence = true
}
