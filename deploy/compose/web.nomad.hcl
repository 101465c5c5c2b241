# Something to leave behind. The service has no check, so its entries go on passing once the tasks are dead.
job "web" {
  group "web" {
    count = 2

    # Without one of its own, Nomad would ask for Consul 1.8.
    constraint {
      attribute = "${attr.consul.version}"
      operator  = "semver"
      value     = ">= 1.7.0"
    }

    network {
      port "http" {}
    }

    service {
      name = "web"
      port = "http"
    }

    task "httpd" {
      driver = "raw_exec"

      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "${NOMAD_ADDR_http}", "-h", "local"]
      }

      template {
        destination = "local/index.html"
        data        = "Allocation {{ env \"NOMAD_ALLOC_ID\" }}\n"
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
