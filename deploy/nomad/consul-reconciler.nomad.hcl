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
  args = [
    "run", "--scope", "cluster",
    "--config", "${NOMAD_TASK_DIR}/config.toml",
    "--state-dir", "${NOMAD_ALLOC_DIR}/data/state",
    "--listen", "${NOMAD_ADDR_http}",
  ]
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
          args            = local.args
          network_mode    = "host"
          readonly_rootfs = true
          cap_drop        = ["all"]
        }
      }

      dynamic "config" {
        for_each = var.driver == "raw_exec" ? [1] : []
        content {
          command = var.command
          args    = local.args
        }
      }

      env {
        CONSUL_HTTP_ADDR       = var.consul_address
        CONSUL_HTTP_TOKEN_FILE = "${NOMAD_SECRETS_DIR}/consul_token"
        NOMAD_ADDR             = var.nomad_address
        NOMAD_TOKEN_FILE       = "${NOMAD_SECRETS_DIR}/nomad_token"
      }

      template {
        destination = "local/config.toml"
        data        = "${var.settings}\n"
      }

      # The daemon reads a token's file again when it changes.
      dynamic "template" {
        for_each = ["consul_token", "nomad_token"]
        content {
          destination = "secrets/${template.value}"
          data        = "{{ with nomadVar \"nomad/jobs/consul-reconciler\" }}{{ .${template.value} }}{{ end }}"
          change_mode = "noop"
        }
      }

      resources {
        cpu    = 200
        memory = 512
      }
    }
  }
}
