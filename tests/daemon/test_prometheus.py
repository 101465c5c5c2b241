"""A real Prometheus, with the shipped configuration, finds real daemons through Consul. Grafana is not run."""

import json
import re
import subprocess
from contextlib import closing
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
from tests.support.wait import eventually

SHIPPED = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())


def shipped_config(box, folder):
    """Only the addresses and the pace differ."""
    token = folder / "consul.token"
    token.write_text(box.consul.create_token((SHIPPED / "consul-policy.hcl").read_text()).secret)
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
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
def watched(box):
    with closing(Cli(box)) as on_host, closing(Cli(box, env=fleet_env(box))) as cli:
        node, cluster = on_host.daemon(), cli.daemon(*CLUSTER, "--interval", "1s")
        node_port = re.sub(r"\b9746\b", str(node.port), (SHIPPED / "consul-service.hcl").read_text())
        (service := cli.folder / "service.hcl").write_text(node_port)
        flags = [f"-http-addr={box.host.consul.url}", f"-token={box.consul.management_token}"]
        subprocess.run([box.consul.binary, "services", "register", *flags, service], check=True, capture_output=True)
        box.host.consul.register("replica", "consul-reconciler", Port=cluster.port)

        address = f"127.0.0.1:{box.ports.one()}"
        flags = [f"--config.file={shipped_config(box, cli.folder)}", f"--storage.tsdb.path={cli.folder}/tsdb"]
        with (cli.folder / "prometheus.log").open("w") as log:
            environment = processes.clean_environment() | {processes.MARK: str(cli.folder)}
            server = subprocess.Popen(
                [prometheus(), *flags, f"--web.listen-address={address}"], env=environment, stderr=log
            )
        api = Api(f"http://{address}")

        def query(expression):
            rows = api.get("/api/v1/query", query=expression)["data"]["result"]
            return [(row["metric"], float(row["value"][1])) for row in rows if row["value"][1] != "NaN"]

        eventually(lambda: query("count(count_over_time(consul_reconciler_info[1m]) > 1) == 2"), "two scrapes of each")
        yield SimpleNamespace(node=node, cluster=cluster, api=api, query=query)
        server.kill()
        server.wait()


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
    only_then = ('verdict=~"missing', 'dry_run="true"')
    assert [s for s in selectors if not watched.query(s) and not any(text in s for text in only_then)] == []
    [group] = watched.api.get("/api/v1/rules")["data"]["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_the_first_removal_shows_as_an_increase(watched, box, finished):
    stale(box, finished, "web")
    eventually(lambda: watched.query('increase(consul_reconciler_removals_total{outcome="removed"}[5m]) > 0'))


def test_an_entry_that_keeps_returning_counts_once_and_fires_its_alert(watched, box, finished):
    key = stale(box, finished, "boomerang", node="rack2")

    def removals_of_it():
        return sum(hour["removed"] for hour in status(watched.cluster, filter="boomerang")["removals"]["hours"])

    for count in (1, 2, 3):
        eventually(lambda count=count: removals_of_it() == count)
        put_in_catalog(box, "rack2", key, "boomerang")
    eventually(lambda: watched.query('ALERTS{alertname="ConsulReconcilerEntriesReturning",alertstate="firing"}'))
    passes = watched.cluster.metric("pass_duration_seconds_count")
    eventually(lambda: watched.cluster.metric("pass_duration_seconds_count") > passes + 1)
    assert watched.cluster.metric("removals_total", outcome="returned") == 1
    assert watched.cluster.metric("stale_entries", passing="true") == 1
    assert "boomerang" not in watched.cluster.get("/metrics")[1]


def test_every_query_of_the_dashboard_returns_data(watched, box):
    box.host.consul.register("wakes-a-pass", "other")
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(queries) >= len(DASHBOARD["panels"]) > 0
    for scope in ("node", "cluster"):
        variables = {"$scope": scope, "$datacenter": ".*", "$__rate_interval": "1m", "$__interval": "1m"}
        for query in queries:
            expression = re.sub(r"\$\w+", lambda name: variables[name[0]], query)  # noqa: B023
            eventually(lambda: watched.query(expression), expression, timeout=20)  # noqa: B023
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert all(labels[label] for labels, _ in watched.query(metric))
