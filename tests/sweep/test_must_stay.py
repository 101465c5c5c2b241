"""Live services that look stale. The grace period is 0 throughout, so that waiting longer could change nothing."""

import socket
import subprocess

import pytest

from tests.support.observer import Observer
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import group, job, service, task, web_job
from tests.support.wait import eventually

SYNC = ("sync", "--json", "--grace", "0")


def run_behind_nat(box, protocol, **fields):
    """As in bridge mode: the registered port is a NAT rule, and no socket has it."""
    listens = {"tcp": [], protocol: ["inner"]}
    server = task(services=[service(f"nat-{protocol}", "outer")], **listens)
    [allocation] = box.run_job(job(f"nat-{protocol}", group(tasks=[server], ports=("outer", "inner")), **fields))
    resources = box.nomad.api.get(f"/v1/allocation/{allocation['ID']}")["AllocatedResources"]
    ports = {port["Label"]: port["Value"] for port in resources["Shared"]["Ports"]}
    rule = f"{protocol} dport {ports['outer']} dnat to 127.0.0.1:{ports['inner']}"
    table = f"table ip {protocol}_nat {{\n chain out {{\n type nat hook output priority -100\n {rule}\n }}\n}}\n"
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)

    def answers():
        with socket.socket(type=socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM) as caller:
            caller.settimeout(2)
            caller.connect(("127.0.0.1", ports["outer"]))
            caller.send(b"?")
            return allocation["ID"].encode() in caller.recv(512)

    eventually(answers, "the task to answer through the NAT rule")
    return box.entries(allocation), answers


def listening(box, web):
    entries = box.entries(*box.run_job(web))
    eventually(lambda: Observer(box.host.consul).client.health.service(web["ID"], passing=True)[1], "it to listen")
    return entries


def test_a_cut_off_clients_lost_allocations_are_held_even_udp_behind_nat(own_network, new_sandbox, new_cli):
    box, web = new_sandbox(heartbeat="5s", relay=True), web_job()
    plain, (tcp, _), (udp, answers) = listening(box, web), run_behind_nat(box, "tcp"), run_behind_nat(box, "udp")
    cli = new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url})
    assert cli(*SYNC).code == 0
    box.nomad.cut_off(box.host.nomad)
    eventually(lambda: {a["ClientStatus"] for a in box.nomad.api.get("/v1/allocations")} == {"lost"}, "all to be lost")

    for _ in ("lost", "lost and then collected"):
        result = cli(*SYNC)
        assert (result.code, result.verdicts(plain | tcp | udp)) == (0, {("hold", "still_serving")})
        box.nomad.collect_garbage()
    assert answers()
    assert plain | tcp | udp <= Observer(box.host.consul).everywhere()


@pytest.mark.parametrize("loss", ["restored", "rebuilt"])
def test_tasks_that_nomads_servers_no_longer_know_are_held(own_network, new_sandbox, new_cli, loss):
    # Rebuilt servers have no tokens, and a client that they do not know yet cannot check one.
    box = new_sandbox(nomad_acls=loss == "restored")
    # A client that the restored servers know an old allocation of gets an older index, and so ignores their list.
    box.run_job(job("older", group(tasks=[task(command=["/bin/sleep", "600"])], ports=()), Type="batch"))
    seasoned, snapshot = new_cli(box), box.nomad.snapshot()
    # Batch jobs, since a deployment's health report would move the index at a time of its own choosing.
    plain, (udp, answers) = listening(box, web_job(Type="batch")), run_behind_nat(box, "udp", Type="batch")
    assert seasoned(*SYNC).code == 0
    if loss == "restored":
        box.nomad.restore(snapshot)
    else:
        box.nomad.rebuild()
        # A client registers again only when something about its node changes.
        box.host.nomad.api.request("POST", "/v1/client/metadata", b'{"Meta": {"rebuilt": "yes"}}')
    eventually(lambda: box.host.nomad.node()["Status"] == "ready", "the client to be known again", timeout=120)
    assert {stub["JobID"] for stub in box.nomad.api.get("/v1/allocations")} <= {"older"}

    for cli in (seasoned, new_cli(box)):
        assert cli(*SYNC).verdicts(plain | udp) == {("hold", "still_serving")}
    assert answers()
    assert plain | udp <= Observer(box.host.consul).everywhere()

    # With its earlier state it knows that the index went back, and holds even what shows no sign of life.
    ghost = "_nomad-task-11111111-2222-3333-4444-555555555555-server-old-"
    box.consul.make_ghost(box.host.consul, ghost, "old")
    held = seasoned(*SYNC)
    assert (held.code, held.verdicts([ghost])) == (3, {("hold", "breaker")})
    forced = seasoned(*SYNC, "--force")
    assert (forced.findings[ghost]["outcome"], forced.verdicts(plain | udp)) == ("removed", {("hold", "still_serving")})


UNADVERTISED = {"consul": {"auto_advertise": False}}  # Its own entry would contradict the proxy's address.


def in_front_of_the_client(box):
    """A proxy that Nomad seems to have as the client's address."""
    proxy = Proxy(box.host.nomad)
    proxy.on(r"^GET /v1/node/[^/]+\?", rewrite(lambda node: node | {"HTTPAddr": proxy.url.removeprefix("http://")}))
    return proxy


def test_only_the_clients_own_404_says_that_it_lacks_an_allocation_and_it_is_sent_no_token(new_sandbox, new_cli):
    box = new_sandbox(client_config=UNADVERTISED)
    key = "_nomad-task-11111111-2222-3333-4444-555555555555-server-old-"
    box.host.consul.register(key, "old")
    with in_front_of_the_client(box) as proxy:
        cli, rules = new_cli(box, env={"NOMAD_ADDR": proxy.url, "NOMAD_HTTP_AUTH": "user:password"}), proxy.rules
        for path, answer in [
            ("client/allocation/", respond(404, "unknown route")),
            ("client/allocation/", respond(404, "No path to node")),
            ("agent/health", respond(200, {"server": {"ok": True}})),
        ]:
            proxy.on(f"^GET /v1/{path}", answer)
            assert cli(*SYNC).verdicts([key]) == {("hold", "unconfirmed")}
            proxy.rules = rules
        assert cli(*SYNC).verdicts([key]) == {("remove", "allocation_forgotten")}
    asked = [r for r in proxy.requests if r.target.startswith(("/v1/client/", "/v1/agent/health"))]
    assert asked and not any({"X-Nomad-Token", "Authorization"} & request.headers.keys() for request in asked)


def test_a_running_task_is_held_after_a_restore_even_if_the_client_disowns_it(new_sandbox, new_cli):
    """Real clients do that only now and then, so a proxy gives the client's denial."""
    box = new_sandbox(client_config=UNADVERTISED)
    box.run_job(job("older", group(tasks=[task(command=["/bin/sleep", "600"])], ports=()), Type="batch"))
    snapshot = box.nomad.snapshot()
    portless = task(services=[service("portless", None)], command=["/bin/sleep", "600"])
    entries = box.entries(*box.run_job(job("portless", group(tasks=[portless], ports=()), Type="batch")))
    box.nomad.restore(snapshot)
    with in_front_of_the_client(box) as proxy:
        proxy.on("^GET /v1/client/allocation/", respond(404, "Unknown allocation"))
        result = new_cli(box, env={"NOMAD_ADDR": proxy.url})(*SYNC)
        assert proxy.count("^GET /v1/client/allocation/")
    assert result.verdicts(entries) == {("hold", "still_serving")}
    assert entries <= Observer(box.host.consul).everywhere()


def test_another_nomad_clusters_entries_are_untouched(new_sandbox, new_cli):
    box = new_sandbox()
    other = box.add_region()
    host = box.add_host(region=other)
    portless = job("theirs", group(tasks=[task(services=[service("theirs", None)])]))
    theirs = box.entries(*box.run_job(portless, region=other))
    ours = {name: value for name, value in box.environment().items() if name.startswith("NOMAD_")}
    result = new_cli(box, host, env=ours)(*SYNC)
    assert (result.code, result.verdicts(theirs)) == (1, {("hold", "node_unlinked")})
    assert theirs <= Observer(host.consul).everywhere()


def test_a_critical_check_and_a_pending_allocation_keep_their_entries(cluster, cli, run_job, observer):
    sick = job("sick", group(tasks=[task(services=[service("sick", check="tcp")], command=["/bin/sleep", "600"])]))
    entries = cluster.entries(*run_job(sick))
    eventually(lambda: observer.client.health.checks("sick")[1], "the catalog to have the check")
    assert [check["Status"] for check in observer.client.health.checks("sick")[1]] == ["critical"]

    # Its template waits for a variable that nobody writes, so no task ever starts.
    waits = {"EmbeddedTmpl": '{{ with nomadVar "nomad/jobs/early" }}{{ end }}', "DestPath": "local/x"}
    init = task("init", command=["/bin/true"], Lifecycle={"Hook": "prestart"}, Templates=[waits])
    early = job("early", group(tasks=[init, task()], services=[service("early")]))
    cluster.nomad.submit(early)
    try:
        entries |= eventually(lambda: cluster.entries(*cluster.nomad.allocations(early, "pending")), "its service")
        result = cli(*SYNC)
        assert cluster.nomad.allocations(early, "pending")
        assert result.verdicts(entries) == {("keep", "allocation_live")}
        assert entries <= observer.everywhere()
    finally:
        cluster.nomad.stop_job(early)
        eventually(lambda: not cluster.entries(*cluster.nomad.allocations(early)), "its service to go")


@pytest.mark.parametrize("scope", ["node", "cluster"])
def test_a_service_that_is_complete_though_not_told_to_stop_is_held_while_it_runs(cluster, cli, run_job, scope):
    """After its node is purged, a client may end an allocation and start it again. A proxy gives that second's view."""
    [allocation] = run_job(web_job())
    entries = cluster.entries(allocation)

    def ended(answer):
        if isinstance(answer, list):
            return [ended(each) for each in answer]
        dead = {"ClientStatus": "complete", "TaskStates": {"server": {"State": "dead"}}}
        return answer | dead if answer["ID"] == allocation["ID"] else answer

    with Proxy(cluster.nomad.server) as proxy:
        proxy.on("^GET /v1/(node/[^/]+/)?allocation", rewrite(ended))
        result = cli(*SYNC, "--scope", scope, env={"NOMAD_ADDR": proxy.url})
    assert result.verdicts(entries) == {("hold", "still_serving")}
