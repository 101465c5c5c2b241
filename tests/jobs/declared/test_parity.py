"""The same group, given to real Nomad and to the reconciler."""

import json
import sys
from pathlib import Path

from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.parse.translate import translate
from tests.jobs.declared.declared_host import DeclaredHost, script, write
from tests.support.wait import eventually, retry_unless

SCRIPTS = {
    "pass": "echo ${NOMAD_TASK_NAME} $WHO",
    "warn": "echo hm; exit 1",
    "fail": "echo no; exit 2",
    "hang": "exec sleep 30",
}
ANY_CONSUL = 'constraint {\nattribute = "${attr.consul.version}"\noperator = "semver"\nvalue = ">= 1.7.0"\n}'
GROUP = """
job "shop" {
  datacenters = ["dc1"]
  meta { tier = "front" }
  group "app" {
    ANY_CONSUL
    meta { owner = "${NOMAD_GROUP_NAME}-team" }
    network {
      port "http" { static = HTTP }
      port "admin" { static = ADMIN }
    }
    service {
      name = "${NOMAD_JOB_NAME}-${NOMAD_META_tier}"
      port = "http"
      tags = ["${NOMAD_META_owner}", "at-${NOMAD_ADDR_http}", "${node.datacenter}", "$${kept}", "${NOMAD_ALLOC_NAME}"]
      meta {
        admin = "${NOMAD_HOST_PORT_admin}"
        node  = "${attr.unique.consul.name}"
        count = 3
      }
      tagged_addresses { public = "127.0.0.9" }
      WEIGHTS
      check {
        type     = "http"
        path     = "/?from=${NOMAD_GROUP_NAME}"
        interval = "1s"
        timeout  = "10s"
        header { X-Probe = ["a", "b"] }
      }
      check {
        name     = "closed-${NOMAD_PORT_admin}"
        type     = "tcp"
        port     = "admin"
        interval = "1s"
        timeout  = "10s"
      }
      check {
        name     = "grpc"
        type     = "grpc"
        port     = "admin"
        interval = "1s"
        timeout  = "1s"
      }
      SCRIPTS
    }
    service {
      address             = "127.0.0.8"
      enable_tag_override = true
    }
    task "server" {
      ANY_CONSUL
      DRIVER
      env { WHO = "${NOMAD_META_tier}-${NOMAD_PORT_http}" }
      resources {
        cpu    = 10
        memory = 64
      }
      service { port = "http" }
      service {
        name = "${JOB}-${WHO}"
        port = "admin"
        tags = [<<-EOT
          two
            lines

          EOT
        , "\\u00e9\\t\\"q\\""]
      }
    }
  }
}
"""


def group(driver, http, admin, *, old):
    scripts = [
        script(name, shell, interval="1s", timeout="1s" if name == "hang" else "20s", more='task = "server"')
        for name, shell in SCRIPTS.items()
    ]
    parts = {"ANY_CONSUL": ANY_CONSUL, "HTTP": str(http), "ADMIN": str(admin), "SCRIPTS": "".join(scripts)}
    text = GROUP.replace("WEIGHTS", "weights {\npassing = 7\nwarning = 3\n}" if not old else "")

    for name, part in (parts | {"DRIVER": driver}).items():
        text = text.replace(name, part)
    # Nomad 1.6.3 has no weights, and never reports a group's script whose arguments hold a variable of its task.
    return text.replace("${NOMAD_TASK_NAME}", "$NOMAD_TASK_NAME") if old else text


def seen(declared_host, prefix):
    """What Consul holds, without what names its owner."""
    services = {}
    for key, entry in declared_host.observer.agent().items():
        if key.startswith(prefix):
            entry["Meta"].pop("external-source", None)
            entry["Meta"].pop("reconciler-folder", None)
            checks = [
                check for check in declared_host.observer.client.agent.checks().values() if check["ServiceID"] == key
            ]
            # A timeout is worded by whoever ran the script.
            entry["Checks"] = {c["Name"]: (c["Type"], c["Status"], c["Name"] == "hang" or c["Output"]) for c in checks}
            retry_unless(all(check["Output"] for check in checks), checks)
            services[entry["Service"]] = entry | {"ID": None}
    return services


def test_a_group_looks_the_same_in_consul_from_nomad_and_from_a_job_file(new_sandbox, new_cli, tmp_path, nomad_version):
    box = new_sandbox(nomad_version=nomad_version, consul_acls=False)
    declared_host, ports = DeclaredHost(box, new_cli(box), tmp_path), (box.ports.one(), box.ports.one())
    old = nomad_version == "1.6.3"
    args = json.dumps(["-m", "http.server", "-b", "127.0.0.1", "-d", str(declared_host.jobs), str(ports[0])])
    raw_exec = f'driver = "raw_exec"\nconfig {{\ncommand = "{sys.executable}"\nargs = {args}\n}}'
    command = 'driver = "command"\nconfig {\nrunning = ["true"]\nexec = ["env"]\n}'
    ours = group(command, *ports, old=old)

    def parsed(text, canonical):
        return box.nomad.api.put("/v1/jobs/parse", {"JobHCL": text, "Canonicalize": canonical})

    box.run_job(parsed(group(raw_exec, *ports, old=old), True))
    write(declared_host.jobs / "shop.hcl", ours)
    declared_host.cli.daemon("--jobs", declared_host.jobs)

    def same():
        nomads = seen(declared_host, "_nomad-task-")
        declared = seen(declared_host, "_reconciler-")
        retry_unless(declared == nomads and len(nomads) == 4, (declared, nomads))
        states = {name: state for name, (_, state, _) in nomads["shop-front"]["Checks"].items() if name in SCRIPTS}
        retry_unless(states == {"pass": "passing", "warn": "warning", "fail": "critical", "hang": "critical"}, states)
        return nomads["shop-front"]["Checks"]['service: "shop-front" check'][1] == "passing"

    eventually(same, "both to give the same services and checks")

    def requests(text):
        return [entry.request for entry in translate(text, Path("shop"), host_node()).entries]

    # JSON has no HCL escapes, so Nomad writes `$${kept}` as a variable.
    for canonical in (False, True):
        as_json = json.dumps({"Job": parsed(ours, canonical)}).replace("${kept}", "$${kept}")
        assert requests(as_json) == requests(ours)
