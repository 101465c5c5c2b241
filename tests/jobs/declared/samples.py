"""One job in each of the three forms of a job file."""

import json

HCL = """\
job "edge" {
  meta { tier = "front" }
  group "lb" {
    count = 2
    network {
      port "http" { static = 8080 }
    }
    service {
      name = "${NOMAD_JOB_NAME}-http"
      port = "http"
      tags = ["${NOMAD_META_tier}", "café"]
      check {
        type     = "script"
        task     = "haproxy"
        command  = "/usr/local/bin/probe"
        args     = ["${MODE}", "$${HOME}"]
        interval = "10s"
        timeout  = "2s"
        check_restart { limit = 3 }
      }
      connect {
        sidecar_service {}
      }
    }
    task "haproxy" {
      driver = "systemd"
      config { unit = "haproxy.service" }
      env { MODE = "deep" }
      resources { cpu = max(1, var.cpu) }
      template {
        destination   = "/etc/haproxy/${MODE}.cfg"
        validate      = ["haproxy", "-c", "-f"]
        change_mode   = "signal"
        change_signal = "SIGUSR2"
        data          = <<-EOT
          bind :{{ env "NOMAD_PORT_http" }}
            log %%{+Q}o $${x}
        EOT
      }
    }
  }
}
"""
DATA = 'bind :{{ env "NOMAD_PORT_http" }}\n  log %{+Q}o ${x}\n'

_SERVICE = {"name": "${NOMAD_JOB_NAME}-http", "tags": ["${NOMAD_META_tier}", "café"]}
_CHECK = {"type": "script", "command": "/usr/local/bin/probe", "args": ["${MODE}", "$${HOME}"]}
_TASK = {"driver": "systemd", "config": {"unit": "haproxy.service"}, "env": {"MODE": "deep"}}
_VALIDATE = ["haproxy", "-c", "-f"]


def _capitalised(fields, **more):
    return {name.capitalize(): value for name, value in fields.items()} | more


def _hcl_json():
    check = _CHECK | {"task": "haproxy", "interval": "10s", "timeout": "2s", "check_restart": {"limit": 3}}
    service = _SERVICE | {"port": "http", "check": [check], "connect": {"sidecar_service": {}}}
    template = {"destination": "/etc/haproxy/${MODE}.cfg", "validate": _VALIDATE, "data": DATA.replace("${", "$${")}
    task = _TASK | {"template": template | {"change_mode": "signal", "change_signal": "SIGUSR2"}}
    group = {"network": {"port": {"http": {"static": 8080}}}, "service": service, "task": {"haproxy": task}}
    return {"job": {"edge": {"meta": {"tier": "front"}, "group": {"lb": group}}}}


def _api_json():
    check = _capitalised(_CHECK, TaskName="haproxy", Interval=10**10, Timeout=2 * 10**9, CheckRestart={"Limit": 3})
    service = _capitalised(_SERVICE, PortLabel="http", Checks=[check], Connect={"SidecarService": {}})
    template = {"DestPath": "/etc/haproxy/${MODE}.cfg", "Validate": _VALIDATE, "EmbeddedTmpl": DATA, "SourcePath": ""}
    task = _capitalised(
        _TASK, Name="haproxy", Templates=[template | {"ChangeMode": "signal", "ChangeSignal": "SIGUSR2"}]
    )
    network = {"ReservedPorts": [{"Label": "http", "Value": 8080}], "DynamicPorts": None}
    group = {"Name": "lb", "Networks": [network], "Services": [service], "Tasks": [task]}
    return {"Job": {"ID": "edge", "Meta": {"tier": "front"}, "TaskGroups": [group], "Version": 4}}


HCL_JSON, API_JSON = json.dumps(_hcl_json(), indent=1), json.dumps(_api_json(), indent=1)
