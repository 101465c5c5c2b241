# HAProxy as an ordinary Nomad job. Run it once with `nomad job run`. Then, and after each edit of its template:
#
#   consul-reconciler apply haproxy.nomad.hcl
#
# docs/apply.md has the rest. Without Consul, delete the consul block, and write nomadService for service below.
job "haproxy" {
  type = "system"

  group "lb" {
    update {
      max_parallel     = 1
      min_healthy_time = "5s"
    }

    network {
      port "http" {
        static = 8080
      }
    }

    task "haproxy" {
      driver      = "docker"
      kill_signal = "SIGUSR1" # Lets open requests finish.

      # Gives the task a Consul token, with which its template reads.
      consul {}

      # HAProxy ignores a bad file and stays healthy, so each new one is checked in the container first.
      meta {
        reconciler_validate_haproxy_cfg = "haproxy -c -f"
      }

      config {
        image        = "haproxy:2.6"
        network_mode = "host"
        command      = "haproxy"
        # With -W, SIGUSR2 starts a new worker on the same sockets.
        args = ["-W", "-db", "-f", "/local/haproxy.cfg"]
      }

      # Nomad writes the first version, so an allocation starts even while consul-reconciler is down.
      template {
        destination   = "local/haproxy.cfg"
        once          = true # Later versions are the reconciler's. Needs Nomad 1.10.2.
        change_mode   = "signal"
        change_signal = "SIGUSR2"
        splay         = "1s"

        data = <<-EOT
          global
              maxconn 4096

          defaults
              mode http
              timeout connect 2s
              timeout client 30s
              timeout server 30s
              retries 3
              option redispatch 1

          frontend http
              bind {{ env "NOMAD_ADDR_http" }}
              # A reload answers the next request of an idle connection before it closes it.
              option idle-close-on-response
              default_backend api

          backend api
              balance roundrobin
          {{- range $number, $instance := service "api" }}
              server api{{ $number }} {{ .Address }}:{{ .Port }} check
          {{- end }}
        EOT
      }

      resources {
        cpu    = 200
        memory = 256
      }
    }
  }
}
