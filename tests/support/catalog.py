"""A catalog with something of everything. Its nodes have no agents, so only the reconciler can change them."""

import json
from urllib.parse import urlencode

from reconciler.model.observation import PAUSE_KEY
from tests.support.cluster_scope import entry_id, put_in_catalog

HTML = """<img src=x onerror="document.title='broken'"><b>&amp;</b>'"""


def status(daemon, **query):
    code, text = daemon.get(f"/v1/status?{urlencode(query)}")
    assert code == 200, text
    return json.loads(text)


def pause(box, note=""):
    box.consul.api.put(f"/v1/kv/{PAUSE_KEY}", note.encode())


def resume(box):
    box.consul.api.delete(f"/v1/kv/{PAUSE_KEY}")


def stale(box, finished, name, *, node="rack1", passing=True, suffix=""):
    """An entry of an allocation that has finished."""
    key = put_in_catalog(box, node, entry_id(finished) + suffix, name)
    if not passing:
        check = {"CheckID": key, "Name": "tcp", "ServiceID": key, "Status": "critical"}
        box.consul.api.put("/v1/catalog/register", {"Node": node, "Address": "127.0.0.1", "Check": check})
    return key


def fill(box, finished, count, per_node=500):
    """Many stale entries, of 100 services, on nodes whose names start with `bulk`."""
    for start in range(0, count, per_node):
        node = f"bulk{start // per_node}"
        box.consul.api.put("/v1/catalog/register", {"Node": node, "Address": "127.0.0.1"})
        services = [
            {"ID": f"_nomad-task-{finished}-server-number{n}-http", "Service": f"bulk-{n % 100}", "Port": 80}
            for n in range(start, min(start + per_node, count))
        ]
        operations = [{"Service": {"Verb": "set", "Node": node, "Service": service}} for service in services]
        for first in range(0, len(operations), 64):
            box.consul.api.put("/v1/txn", operations[first : first + 64])
