# HAProxy as a Nomad task, with a configuration that consul-reconciler renders on the host.
# Put haproxy-declared.hcl and haproxy.cfg.tmpl in the reconciler's jobs folder, and give each client the folder:
#
#   client {
#     host_volume "haproxy-config" {
#       path      = "/var/lib/haproxy-config"
#       read_only = true
#     }
#   }
job "haproxy" {
  type = "system"

  group "lb" {
    network {
      port "http" {
        static = 8080
      }
    }

    # The folder, not the file: each render is a new file, and a mount of one file would keep the first for ever.
    volume "config" {
      type      = "host"
      source    = "haproxy-config"
      read_only = true
    }

    task "wait-for-config" {
      driver = "docker"

      lifecycle {
        hook = "prestart"
      }

      config {
        image   = "haproxy:2.6"
        command = "sh"
        args    = ["-c", "until test -s /etc/haproxy/${NOMAD_ALLOC_ID}.cfg; do sleep 0.2; done"]
      }

      volume_mount {
        volume      = "config"
        destination = "/etc/haproxy"
      }

      resources {
        cpu    = 20
        memory = 32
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
        args = ["-W", "-db", "-f", "/etc/haproxy/${NOMAD_ALLOC_ID}.cfg"]
      }

      volume_mount {
        volume      = "config"
        destination = "/etc/haproxy"
      }

      resources {
        cpu    = 200
        memory = 256
      }
    }
  }
}
