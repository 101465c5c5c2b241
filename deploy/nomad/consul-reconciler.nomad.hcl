# Cluster scope: two replicas, of which the one that holds the lock acts. docs/containers.md has the steps.
#
#   nomad var put nomad/jobs/consul-reconciler consul_token=@consul.token nomad_token=@nomad.token
#   nomad job run -var image=IMAGE consul-reconciler.nomad.hcl

variable "driver" {
  description = "docker, or raw_exec for hosts where the package is installed."
  default     = "docker"

  validation {
    condition     = var.driver == "docker" || var.driver == "raw_exec"
    error_message = "The driver must be docker or raw_exec."
  }
}

variable "image" {
  description = "For docker: the image built from the Dockerfile."
  default     = "consul-reconciler:local"
}

variable "command" {
  description = "For raw_exec: the program."
  default     = "consul-reconciler"
}

variable "user" {
  description = "Who runs it. Under raw_exec that user must be able to enter Nomad's data folder."
  default     = ""
}

variable "datacenters" {
  default = ["*"]
}

variable "consul_address" {
  default = "http://127.0.0.1:8500"
}

variable "nomad_address" {
  default = "http://127.0.0.1:4646"
}

variable "settings" {
  description = "The text of the configuration file, as in: dry_run = true"
  default     = ""
}

locals {
  # Items that the Nomad variable may have for TLS, each with the variable that then names its file.
  tls_items = {
    consul_ca   = "CONSUL_CACERT"
    consul_cert = "CONSUL_CLIENT_CERT"
    consul_key  = "CONSUL_CLIENT_KEY"
    nomad_ca    = "NOMAD_CACERT"
    nomad_cert  = "NOMAD_CLIENT_CERT"
    nomad_key   = "NOMAD_CLIENT_KEY"
  }
}

job "consul-reconciler" {
  datacenters = var.datacenters

  constraint {
    distinct_hosts = true
  }

  update {
    max_parallel = 1
    auto_revert  = true
  }

  group "cluster" {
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

    # The state holds the journal, and what the breaker knows of Nomad's index.
    ephemeral_disk {
      sticky  = true
      migrate = true
    }

    service {
      name = "consul-reconciler"
      port = "http"
      tags = ["cluster"]

      # No check_restart: /health fails when an agent does, and a restart would not help.
      check {
        type     = "http"
        path     = "/health"
        interval = "10s"
        timeout  = "5s"
      }
    }

    task "reconciler" {
      driver = var.driver
      user   = var.user

      dynamic "config" {
        for_each = var.driver == "docker" ? [1] : []
        content {
          image           = var.image
          args            = ["run"]
          network_mode    = "host"
          readonly_rootfs = true
          cap_drop        = ["all"]
        }
      }

      dynamic "config" {
        for_each = var.driver == "raw_exec" ? [1] : []
        content {
          command = var.command
          args    = ["run"]
        }
      }

      # Variables and not flags, so that a command run by `nomad alloc exec` has them too.
      env {
        CONSUL_RECONCILER_SCOPE     = "cluster"
        CONSUL_RECONCILER_CONFIG    = "${NOMAD_TASK_DIR}/config.toml"
        CONSUL_RECONCILER_STATE_DIR = "${NOMAD_ALLOC_DIR}/data/state"
        CONSUL_RECONCILER_LISTEN    = "${NOMAD_ADDR_http}"

        CONSUL_HTTP_ADDR       = var.consul_address
        CONSUL_HTTP_TOKEN_FILE = "${NOMAD_SECRETS_DIR}/consul_token"
        NOMAD_ADDR             = var.nomad_address
        NOMAD_TOKEN_FILE       = "${NOMAD_SECRETS_DIR}/nomad_token"
      }

      template {
        destination = "local/config.toml"
        data        = "${var.settings}\n"
      }

      # The daemon reads each of these files again when it changes.
      dynamic "template" {
        for_each = concat(["consul_token", "nomad_token"], keys(local.tls_items))
        content {
          destination = "secrets/${template.value}"
          data        = "{{ with nomadVar \"nomad/jobs/consul-reconciler\" }}{{ .${template.value} }}{{ end }}"
          change_mode = "noop"
        }
      }

      template {
        destination = "local/tls.env"
        env         = true
        data        = <<-EOT
          {{ with nomadVar "nomad/jobs/consul-reconciler" }}
          %{ for item, variable in local.tls_items }
          {{ if .${item}.Value }}${variable}={{ env "NOMAD_SECRETS_DIR" }}/${item}{{ end }}
          %{ endfor }
          {{ end }}
        EOT
      }

      resources {
        cpu    = 200
        memory = 512
      }
    }
  }
}
