# For Consul's configuration folder on each host with a daemon, which needs `listen = ":9746"`.
# With ACLs, add a `token` that may write this service. The Nomad job registers its replicas itself.
service {
  name = "consul-reconciler"
  port = 9746
  tags = ["node"]

  check {
    http     = "http://127.0.0.1:9746/health"
    interval = "10s"
    timeout  = "5s"
  }
}
