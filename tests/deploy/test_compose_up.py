"""`docker compose up` and the tour of docs/containers.md, on a real Docker.

Each image that would be pulled has a stand-in of the same name: busybox with the sandbox's Consul, Nomad or Prometheus,
as a plain user where the real image has one. Grafana's only sleeps.
"""

import json
import time
from pathlib import Path

import pytest
import yaml

from reconciler.sandbox import binaries
from reconciler.sandbox.api import ApiError
from tests.support.cli import ROOT
from tests.support.manual import examples, run_script
from tests.support.needs import needs, needs_containers
from tests.support.prometheus import prometheus
from tests.support.sandbox import images, namespaces
from tests.support.sandbox.api import Api
from tests.support.wait import eventually, retry_unless

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

TOUR = [line for line in examples("containers.md", "Docker Compose")[0].splitlines() if line.startswith("docker")]
CONSUL, NOMAD, RECONCILER, PROMETHEUS = (Api(f"http://127.0.0.1:{port}") for port in (8500, 4646, 9746, 9090))

# Such a Consul has no limit on a server's time off, and refuses a setting that it does not know.
OLD_CONSUL = """
grep -v ^server_rejoin_age_max /etc/consul/agent.hcl >/tmp/agent.hcl
exec consul agent -config-file=/tmp/agent.hcl
"""

# `privileged` asks for every capability, and fails where root itself lacks one. This is what the client uses of it.
FEWER_PRIVILEGES = """
services:
  nomad-client:
    privileged: false
    cap_add: [SYS_ADMIN]
    security_opt: [apparmor=unconfined]
    volumes: [/sys/fs/cgroup:/sys/fs/cgroup]
"""


def import_stand_ins(machine, programs, folder):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    (empty := folder / "empty").mkdir()
    limits_time_off = binaries.version_of(programs["consul"]) >= (1, 15, 3)
    (start := folder / "start").write_text('exec consul "$@"' if limits_time_off else OLD_CONSUL)

    def stand_in(service, files, *instructions):
        images.import_busybox(machine, services[service]["image"], files, *instructions)

    images.import_python(machine)
    stand_in("host", {})
    stand_in("grafana", {}, 'CMD ["sh", "-c", "trap exit TERM; sleep infinity & wait"]')
    stand_in("nomad-server", {"bin/nomad": programs["nomad"]}, 'ENTRYPOINT ["nomad"]')
    files = {"bin/consul": programs["consul"], "start": start, "consul/data": empty}
    stand_in("consul", files, 'ENTRYPOINT ["sh", "/start"]', "USER nobody")
    files = {"bin/prometheus": programs["prometheus"], "prometheus": empty}
    stand_in("prometheus", files, 'ENTRYPOINT ["prometheus"]', "USER nobody", "WORKDIR /prometheus")


@pytest.fixture
def host(new_sandbox, tmp_path):
    needs_containers()
    needs("debootstrap")
    images.download()
    compose = binaries.fetch("docker-compose")
    programs = {
        "consul": binaries.fetch("consul", binaries.CONSUL_VERSION),
        "nomad": binaries.fetch("nomad", binaries.NOMAD_VERSION),
        "prometheus": prometheus(),
    }
    host = new_sandbox(containers=True, consul=False, nomad=False, start=False).host
    host.boot()
    (plugins := host.machine.folder / ".docker" / "cli-plugins").mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(compose)
    import_stand_ins(host.machine, programs, tmp_path)
    return host


def test_the_stack_starts_the_tour_works_and_it_starts_again_after_a_power_cut(host, tmp_path):
    (override := tmp_path / "override.yml").write_text(FEWER_PRIVILEGES)
    # Docker 20.10 comes without buildx.
    env = {"DOCKER_BUILDKIT": "0", "COMPOSE_FILE": f"docker-compose.yml:{override}"}
    read_token, kill, history, start, remove = TOUR

    def run(script):
        return run_script(host.machine, script, env=env)

    def get(api, path, **query):
        with namespaces.entered("net", Path(f"/proc/{host.machine.pid}/ns/net")):
            return api.get(path, **query)

    def wait_for(probe):
        try:
            return eventually(probe, interval=0.5, timeout=180)
        except AssertionError:
            print(run("docker compose ps --all; docker compose logs --tail=25"))
            raise

    def web():
        return {entry["ServiceID"] for entry in get(CONSUL.using(token), "/v1/catalog/service/web")}

    def is_settled():
        rows = get(RECONCILER, "/v1/status", filter="web")["findings"]["rows"]
        retry_unless([row["state"] for row in rows] == ["kept", "kept"], rows)
        health = get(RECONCILER, "/health")
        retry_unless(health["status"] == "ok", health)
        for entry in get(CONSUL.using(token), "/v1/catalog/service/web"):
            page = run(f"docker compose exec host wget -qO- http://127.0.0.1:{entry['ServicePort']} || true")
            retry_unless(page and page.split()[1] in entry["ServiceID"], (entry["ServiceID"], page))
        return len(web()) == 2

    run("docker compose up --detach")
    token = run(read_token)
    wait_for(is_settled)
    wait_for(lambda: get(PROMETHEUS, "/api/v1/query", query="consul_reconciler_healthy==1")["data"]["result"])
    assert get(CONSUL, "/v1/catalog/service/web") == []
    with pytest.raises(ApiError, match="403"):
        get(NOMAD, "/v1/jobs")

    first = web()
    run(kill)
    wait_for(lambda: not web())
    records = json.loads(run(f"{history} --json"))["records"]
    assert {(record["id"], record["reason"]) for record in records} == {(id, "task_dead") for id in first}
    run(start)
    wait_for(is_settled)

    host.power_cut()
    host.boot()
    # From 1.15.3 Consul notes here when it last ran.
    [volume] = host.machine.folder.glob("docker/volumes/*consul-data/_data")
    if (note := volume / "server_metadata.json").exists():
        note.write_text(json.dumps({"last_seen_unix": int(time.time()) - 30 * 24 * 3600}))
    run("docker compose up --detach")
    wait_for(is_settled)
    assert first <= {record["id"] for record in json.loads(run(f"{history} --json"))["records"]}

    run(remove)
    assert run("docker ps --all --quiet; docker volume ls --quiet") == ""
