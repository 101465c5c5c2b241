"""An edge host outside Nomad: real HAProxy under a real systemd, with the shipped units."""

import shutil
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.jobs.templates.declaring import tokens
from tests.jobs.templates.traffic import Traffic, get
from tests.support.needs import needs
from tests.support.systemd import Machine, needs_systemd
from tests.support.wait import eventually

pytestmark = needs_systemd

JOB = """
job "edge" {
  group "lb" {
    network {
      port "http" { static = 8080 }
    }
    service {
      name = "${NOMAD_JOB_NAME}-http"
      port = "http"
      check {
        type     = "script"
        task     = "haproxy"
        command  = "/opt/probe"
        interval = "10s"
        timeout  = "2s"
        check_restart { limit = 3 }
      }
    }
    task "haproxy" {
      driver = "systemd"
      config { unit = "haproxy.service" }
      template {
        source        = "/etc/edge/haproxy.cfg.tmpl"
        destination   = "/etc/haproxy/haproxy.cfg"
        validate      = ["haproxy", "-c", "-f"]
        change_mode   = "signal"
        change_signal = "SIGUSR2"
      }
    }
  }
}
"""
SOURCE = """defaults
    mode http
    timeout connect 5s
    timeout client 30s
    timeout server 30s
listen http
    bind 127.0.0.1:{{ env "NOMAD_PORT_http" }}
    option idle-close-on-response
{{- range service "shop" }}
    server {{ .ID }} {{ .Address }}:{{ .Port }}
{{- end }}
"""


class Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(self.server.server_port).encode())

    def log_message(self, *_):
        pass


@pytest.mark.full
def test_haproxy_follows_services_and_its_source_and_no_request_fails(new_sandbox, tmp_path):
    needs("haproxy")
    box = new_sandbox(nomad=False)
    port, consul = box.ports.one(), box.host.consul
    with ExitStack() as stack:

        def add_backend(name):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Backend))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            consul.register(name, "shop", Port=server.server_port)
            return str(server.server_port)

        first = add_backend("first")
        machine = stack.enter_context(Machine(tmp_path / "disk"))
        config = f'listen = "127.0.0.1:{box.ports.one()}"\nno_nomad = true\n[consul]\naddress = "{consul.url}"\n'
        machine.install_units("--jobs", "/etc/edge/jobs", config=config + 'token_file = "/etc/edge/token"\n')
        machine.write("/etc/edge/token", tokens(box)["CONSUL_HTTP_TOKEN"], 0o600)
        machine.write("/opt/probe", "#!/bin/sh\ntrue\n", 0o755)
        machine.write("/etc/edge/haproxy.cfg.tmpl", SOURCE)
        machine.write("/etc/edge/jobs/edge.hcl", JOB.replace("8080", str(port)))
        start = f"{shutil.which('haproxy')} -Ws -f /etc/haproxy/haproxy.cfg"
        doctor = ("consul-reconciler", "doctor", "--jobs", "/etc/edge/jobs")
        assert "systemd has no unit haproxy.service" in machine.run(*doctor, check=False).stdout
        machine.add_unit("haproxy.service", f"[Service]\nType=notify\nExecStart={start}\n")
        machine.run("consul-reconciler", "render", "--jobs", "/etc/edge/jobs")
        machine.systemctl("start", "haproxy.service", "consul-reconciler.service")
        master = machine.show("haproxy.service", "MainPID")
        assert "root can signal and restart edge/lb/haproxy" in machine.run(*doctor, check=False).stdout

        with Traffic(port) as traffic:
            second = add_backend("second")
            traffic.comes_from([first, second])
            consul.api.put("/v1/agent/service/deregister/first")
            route = "    http-request return status 204 if { path /new }\n"
            machine.write("/etc/edge/haproxy.cfg.tmpl", SOURCE + route)
            eventually(lambda: get(port, "/new")[0] == 204, "the new route")
            traffic.comes_from([second])
        eventually(lambda: box.consul.api.get("/v1/health/service/edge-http", passing=True), "its script to pass")
        assert machine.show("haproxy.service", "MainPID") == master
