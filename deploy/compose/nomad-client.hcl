name                 = "host1"
data_dir             = "/nomad/data"
bind_addr            = "127.0.0.1"
disable_update_check = true

ports {
  http = 4656
}

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

acl {
  enabled = true
}

client {
  enabled           = true
  servers           = ["127.0.0.1:4647"]
  network_interface = "lo"
  cpu_total_compute = 2000

  options = {
    "driver.allowlist"     = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
