name                 = "server"
data_dir             = "/nomad/data"
bind_addr            = "127.0.0.1"
disable_update_check = true

addresses {
  http = "0.0.0.0"
}

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

acl {
  enabled = true
}

server {
  enabled          = true
  bootstrap_expect = 1
  raft_multiplier  = 1
}
