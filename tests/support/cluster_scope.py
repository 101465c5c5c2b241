"""What the tests of cluster scope share."""

import json
from uuid import uuid4

from reconciler.model.entry import MARK_KEY
from tests.support.policies import policy
from tests.support.sandbox.jobs import group, job, task
from tests.support.wait import eventually

CLUSTER = ("--scope", "cluster")
QUICK = '[cluster]\nmin_gap = "100ms"\n'
# Long enough for a client on a busy machine, short enough to wait for.
HEARTBEAT = "6s"
LOCK = "consul-reconciler/leader/global"


def fleet_env(box, *extra_policies, region=None):
    """The servers' addresses, and a token with the shipped policy."""
    region = region or box.nomad
    token = box.consul.create_token(policy("consul-cluster", *extra_policies))
    return {
        "CONSUL_HTTP_ADDR": box.consul.server.url,
        "CONSUL_HTTP_TOKEN": token.secret,
        "NOMAD_ADDR": region.server.url,
        "NOMAD_TOKEN": region.reconciler_token,
    }


def config(cli, text):
    path = cli.folder / f"{uuid4().hex}.toml"
    path.write_text(text)
    return "--config", path


def end_sessions(box):
    for session in box.consul.api.get("/v1/session/list"):
        box.consul.api.put(f"/v1/session/destroy/{session['ID']}")


def health(daemon):
    return json.loads(daemon.health()[1])


def finished_allocation(box, host="host1"):
    batch = job(f"batch-{uuid4().hex[:8]}", group(tasks=[task(command=["/bin/true"])]), host=host, Type="batch")
    box.nomad.submit(batch)
    return box.nomad.wait_for(batch, "complete")[0]["ID"]


def entry_id(allocation=None):
    return f"_nomad-task-{allocation or uuid4()}-server-web-{uuid4().hex[:8]}"


def put_in_catalog(box, node, service_id, name="web", **fields):
    """On a node with no agent, so that nothing but the reconciler can remove it."""
    service = {"ID": service_id, "Service": name, "Port": 80, **fields}
    box.consul.api.put("/v1/catalog/register", {"Node": node, "Address": "127.0.0.1", "Service": service})
    return service_id


def wake_anti_entropy(box, host):
    """An agent that is given a new token compares itself with the catalog at once, not within a minute or two."""
    token = box.consul.create_token('node_prefix "" { policy = "write" }\nservice_prefix "" { policy = "write" }')
    host.consul.api.put("/v1/agent/token/agent", {"Token": token.secret})


def marked(box, host):
    return {key for key, service in box.consul.catalog(host.name).items() if MARK_KEY in (service["Meta"] or {})}


def wait_for_client_check(box, host):
    """If it changes after a mark, the removal waits for minutes."""

    def passing():
        checks = box.consul.api.get(f"/v1/health/node/{host.name}")
        return {c["Status"] for c in checks if c["ServiceID"].startswith("_nomad-client-")} == {"passing"}

    eventually(passing, "the Nomad client's check to pass")


def passes(daemon):
    return daemon.metric("pass_duration_seconds_count")


def more_passes(daemon, count=2):
    before = passes(daemon)
    eventually(lambda: passes(daemon) >= before + count, "more passes")


def wait_dead(box, *hosts):
    def dead():
        checks = box.consul.api.get("/v1/health/state/critical")
        return {host.name for host in hosts} <= {c["Node"] for c in checks if c["CheckID"] == "serfHealth"}

    eventually(dead, "serfHealth to turn critical")
