"""A real Prometheus, with the shipped configuration, finds real daemons through Consul, and tells a real Alertmanager.

Grafana is not run. A server on loopback stands in for the chat and the webhook.
"""

import json
import re
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from reconciler.sandbox import processes
from tests.support.catalog import stale, status
from tests.support.cli import ROOT, Cli
from tests.support.cluster_scope import CLUSTER, fleet_env, put_in_catalog
from tests.support.needs import needs
from tests.support.prometheus import prometheus
from tests.support.sandbox.api import Api
from tests.support.wait import eventually, retry_unless

SHIPPED = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())


@contextmanager
def running(folder, program, *flags):
    environment = processes.clean_environment() | {processes.MARK: str(folder)}
    with (folder / f"{Path(program).name}.log").open("w") as log:
        server = subprocess.Popen([program, *flags], env=environment, stderr=log)
    with server:
        try:
            yield
        finally:
            server.kill()


@pytest.fixture(scope="module")
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages[self.path].append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.messages = f"http://127.0.0.1:{server.server_port}", {"/chat": [], "/webhook": []}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def alertmanager(box, receiver):
    """Its address. Only the addresses and the pace differ from the shipped configuration."""
    needs("prometheus-alertmanager")
    (folder := box.folder / "alertmanager").mkdir()
    (folder / "chat.url").write_text(f"{receiver.url}/chat")
    text = (ROOT / "deploy/alertmanager/alertmanager.yml").read_text()
    text = text.replace("/etc/alertmanager", str(folder)).replace("http://127.0.0.1:5001/", f"{receiver.url}/webhook")
    text = re.sub(r"(group_wait|group_interval): \w+", r"\1: 1s", text)
    (folder / "config.yml").write_text(text)
    address = f"127.0.0.1:{box.ports.one()}"
    flags = [f"--config.file={folder}/config.yml", f"--storage.path={folder}", f"--web.listen-address={address}"]
    with running(folder, "prometheus-alertmanager", *flags, "--cluster.listen-address="):
        eventually(lambda: Api(f"http://{address}").get("/api/v2/status"), "Alertmanager to start")
        yield address


def shipped_config(box, folder, alertmanager):
    """Only the addresses and the pace differ."""
    token = folder / "consul.token"
    token.write_text(box.consul.create_token((SHIPPED / "consul-policy.hcl").read_text()).secret)
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
    alerting = re.search(r"^( *)alerting:\n(\1 .*\n)+", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)[0]
    config |= yaml.safe_load(alerting.replace("127.0.0.1:9093", alertmanager))
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(SHIPPED / name) for name in config["rule_files"]]
    [discovery] = config["scrape_configs"][0]["consul_sd_configs"]
    discovery["server"], discovery["authorization"]["credentials_file"] = (
        f"127.0.0.1:{box.host.consul.port}",
        str(token),
    )
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


@pytest.fixture(scope="module")
def watched(box, alertmanager):
    with closing(Cli(box)) as on_host, closing(Cli(box, env=fleet_env(box))) as cli:
        node, cluster = on_host.daemon(), cli.daemon(*CLUSTER, "--interval", "1s")
        node_port = re.sub(r"\b9746\b", str(node.port), (SHIPPED / "consul-service.hcl").read_text())
        (service := cli.folder / "service.hcl").write_text(node_port)
        flags = [f"-http-addr={box.host.consul.url}", f"-token={box.consul.management_token}"]
        subprocess.run([box.consul.binary, "services", "register", *flags, service], check=True, capture_output=True)
        box.host.consul.register("replica", "consul-reconciler", Port=cluster.port)

        address = f"127.0.0.1:{box.ports.one()}"
        flags = [
            f"--config.file={shipped_config(box, cli.folder, alertmanager)}",
            f"--storage.tsdb.path={cli.folder}/tsdb",
        ]
        api = Api(f"http://{address}")

        def query(expression):
            rows = api.get("/api/v1/query", query=expression)["data"]["result"]
            return [(row["metric"], float(row["value"][1])) for row in rows if row["value"][1] != "NaN"]

        with running(cli.folder, prometheus(), *flags, f"--web.listen-address={address}"):
            eventually(lambda: query("count(count_over_time(consul_reconciler_info[1m]) > 1) == 2"), "two scrapes")
            yield SimpleNamespace(node=node, cluster=cluster, api=api, query=query)


def test_both_daemons_are_found_and_labelled(watched):
    found = {(m["scope"], m["node"], m["datacenter"], m["job"]) for m, _ in watched.query("consul_reconciler_info")}
    assert found == {(scope, "host1", "dc1", "consul-reconciler") for scope in ("node", "cluster")}


def test_promtool_finds_no_fault_in_the_metrics(watched):
    needs("promtool")
    text = watched.node.get("/metrics")[1]
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_metrics_are_those_that_the_manual_lists(watched):
    exported = set(re.findall(r"^# TYPE consul_reconciler_(\w+)", watched.node.get("/metrics")[1], re.MULTILINE))
    section = (ROOT / "docs/monitoring.md").read_text().split("## Metrics")[1].split("\n#")[0]
    assert exported == set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))


def test_every_series_that_an_alert_selects_exists_before_anything_goes_wrong(watched):
    selectors = set(re.findall(r"consul_reconciler_\w+(?:\{.*?\})?", (SHIPPED / "alerts.yml").read_text()))
    only_then = ("_entries{verdict=", "_leftovers{", 'dry_run="true"')  # A finding's series comes with the finding.
    assert [s for s in selectors if not watched.query(s) and not any(text in s for text in only_then)] == []
    [group] = watched.api.get("/api/v1/rules")["data"]["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def told(receiver, name, text):
    """Waits until both the chat and the webhook have this alert, and returns the chat's message."""

    def both():
        chat = [m["attachments"][0] for m in receiver.messages["/chat"]]
        alerts = [alert for message in receiver.messages["/webhook"] for alert in message["alerts"]]
        arrived = any(a["labels"]["alertname"] == name and text in a["annotations"]["summary"] for a in alerts)
        retry_unless(arrived, alerts)
        return next((m for m in chat if m["title"].startswith(f"{name}:") and text in m["text"]), None)

    return eventually(both, f"{name} to arrive")


def test_the_first_removal_shows_as_an_increase_and_is_told(watched, receiver, box, finished):
    stale(box, finished, "web")
    eventually(lambda: watched.query('increase(consul_reconciler_removals_total{outcome="removed"}[5m]) > 0'))
    summary = "The reconciler on host1 removed stale entries (about 1, allocation_finished)."
    message = told(receiver, "ConsulReconcilerRemoved", summary)
    assert message["title"] == "ConsulReconcilerRemoved: info"
    assert message["text"] == f"{summary}\nSee docs/monitoring.md#notices"
    assert {m["receiver"] for m in receiver.messages["/webhook"]} == {"notices"}


def test_an_entry_that_keeps_returning_counts_once_and_fires_its_alert(watched, receiver, box, finished):
    key = stale(box, finished, "boomerang", node="rack2")

    def removals_of_it():
        return sum(hour["removed"] for hour in status(watched.cluster, filter="boomerang")["removals"]["hours"])

    for count in (1, 2, 3):
        eventually(lambda count=count: removals_of_it() == count)
        put_in_catalog(box, "rack2", key, "boomerang")
    eventually(lambda: watched.query('ALERTS{alertname="ConsulReconcilerEntriesReturning",alertstate="firing"}'))
    assert told(receiver, "ConsulReconcilerEntriesReturning", "keep coming back")["title"].endswith(": warning")
    passes = watched.cluster.metric("pass_duration_seconds_count")
    eventually(lambda: watched.cluster.metric("pass_duration_seconds_count") > passes + 1)
    assert watched.cluster.metric("removals_total", outcome="returned") == 1
    assert watched.cluster.metric("stale_entries", passing="true") == 1
    assert "boomerang" not in watched.cluster.get("/metrics")[1]


def filled_in(query, scope):
    variables = {"$scope": scope, "$datacenter": ".*", "$__rate_interval": "1m", "$__interval": "1m", "$__range": "1h"}
    return re.sub(r"\$\w+", lambda name: variables[name[0]], query)


def test_the_dashboard_s_table_has_a_row_for_the_host(watched):
    """After the entry above has returned."""
    [panel] = [panel for panel in DASHBOARD["panels"] if panel["type"] == "table"]
    names = panel["transformations"][-1]["options"]["renameByName"]

    def row(scope):
        cells = {}
        for target in panel["targets"]:
            [(labels, value)] = watched.query(filled_in(target["expr"], scope))
            assert labels == {"datacenter": "dc1", "node": "host1"}  # Grafana merges the rows by these.
            cells[names[f"Value #{target['refId']}"]] = value
        return cells

    quiet = {"Stale": 0, "Missing": 0, "Mismatched": 0, "Held": 0, "Removed": 0, "Healthy": 1}
    assert row("node").items() >= quiet.items()
    cluster = row("cluster")
    assert (cluster["Stale"], cluster["Removed"] >= 4, cluster["Since a complete pass"] >= 0) == (1, True, True)


def test_every_query_of_the_dashboard_returns_data(watched, box):
    box.host.consul.register("wakes-a-pass", "other")
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(queries) >= len(DASHBOARD["panels"]) > 0
    for scope in ("node", "cluster"):
        for query in queries:
            expression = filled_in(query, scope)
            eventually(lambda: watched.query(expression), expression, timeout=20)  # noqa: B023
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert all(labels[label] for labels, _ in watched.query(metric))


@pytest.mark.full
def test_what_a_dry_run_would_remove_is_told(watched, receiver, box, finished, new_cli):
    watched.cluster.stop()
    key = stale(box, finished, "spared", node="rack3")
    dry_run = new_cli(box, env=fleet_env(box)).daemon(*CLUSTER, "--dry-run")
    # On the stopped daemon's port, a scrape before the first pass would send the notice with that daemon's count.
    box.host.consul.register("replica", "consul-reconciler", Port=dry_run.port)
    count = int(dry_run.metric("entries", verdict="remove"))
    summary = f"The dry run on host1 would remove what is stale ({count}, allocation_finished)."
    assert told(receiver, "ConsulReconcilerWouldRemove", summary)["title"].endswith(": info")
    assert key in box.consul.catalog("rack3")
