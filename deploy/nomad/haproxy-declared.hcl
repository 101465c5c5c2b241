# For consul-reconciler's jobs folder, not for Nomad. It renders the configuration of haproxy.nomad.hcl.
job "haproxy-config" {
  group "lb" {
    task "haproxy" {
      driver = "nomad"

      config {
        job  = "haproxy"
        task = "haproxy"
      }

      template {
        source      = "haproxy.cfg.tmpl"
        destination = "/var/lib/haproxy-config/${NOMAD_ALLOC_ID}.cfg"
        # This runs on the host, which needs the same version of HAProxy as the task.
        validate      = ["haproxy", "-c", "-f"]
        change_mode   = "signal"
        change_signal = "SIGUSR2"
        splay         = "1s"
      }
    }
  }
}
