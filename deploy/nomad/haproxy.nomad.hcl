# HAProxy as an ordinary Nomad job. To edit its configuration while it runs:
#
#   consul-reconciler adopt haproxy --write --jobs /etc/consul-reconciler/jobs
#
# docs/templates.md has the steps. Without Consul, write nomadService for service below.
job "haproxy" {
  type = "system"

  group "lb" {
    network {
      port "http" {
        static = 8080
      }
    }

    task "haproxy" {
      driver      = "docker"
      kill_signal = "SIGUSR1" # Lets open requests finish.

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
