"""A healthy cluster has no finding on traffic, whatever ordinary work goes on."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.support.cluster_scope import CLUSTER, fleet_env
from tests.support.sandbox.jobs import SECOND, group, job, service, task
from tests.support.wait import eventually
from tests.traffic.reports import PATIENCE, check, reported, steps, takes_traffic
from tests.traffic.test_on_one_host import READS_SERVICES, after

SOON = {"MaxParallel": 1, "MinHealthyTime": SECOND}


def release(version):
    script = check("script", "script", Command="/bin/true")
    services = [
        service("web", Checks=[check(f"http-{version}", "http", Path="/", Interval=3 * SECOND), script]),
        service("names", "dns"),
        service("worker", None),
        service("native", Provider="nomad", Checks=[check("tcp")]),
    ]
    consul, native = services[:3], services[3:]
    env = {"VERSION": str(version)}
    server = after(30 if version else 2, task(services=consul, udp=["dns"], Env=env, ShutdownDelay=SECOND))
    first = task(
        "first", command=["/bin/sleep", "1"], Lifecycle={"Hook": "prestart"}, Services=[service("first", None)]
    )
    last = task("last", command=["/bin/true"], Lifecycle={"Hook": "poststop"}, Services=[service("last", None)])
    first["Constraints"] = last["Constraints"] = server["Constraints"]
    rolling = {"Update": SOON | {"Canary": 1, "AutoPromote": True}, "Migrate": SOON}
    app = group(tasks=[first, server, last], services=[service("front")], ports=("http", "dns"), **rolling)
    return job("shop", app, group("own", tasks=[after(2, task(services=native, Env=env))], **rolling))


@pytest.mark.full
@pytest.mark.timeout(600)
def test_deployments_canaries_restarts_of_agents_and_a_drain_show_nothing(new_sandbox, new_cli):
    box = new_sandbox(start=False, separate_consul_server=True)
    agent, nomad = box.host.consul, box.nomad
    agent.config["ports"]["dns"] = box.ports.one()
    box.start()
    agent.config["acl"]["tokens"]["default"] = token = box.consul.create_token(READS_SERVICES).secret
    agent.api.put("/v1/agent/token/default", {"Token": token})
    cli, fleet, over = new_cli(box), new_cli(box, env=fleet_env(box)), Event()
    daemons = [cli.daemon("--interval", "1s"), fleet.daemon(*CLUSTER, "--interval", "1s")]

    def deploy(version):
        nomad.submit(release(version))

        def deployed():
            latest = nomad.api.get("/v1/job/shop/deployment")
            return latest and (latest["JobVersion"], latest["Status"]) == (version, "successful")

        eventually(deployed, "the deployment to end", timeout=PATIENCE)

    def keep_planning():
        found = []
        while not over.wait(2):
            found.append(reported(cli("plan", "--json")))
        return found

    with ThreadPoolExecutor() as pool:
        plans = pool.submit(keep_planning)
        try:
            deploy(0)
            deploy(1)
            # Until then, it would count as starting.
            eventually(lambda: all(takes_traffic(cli, name) for name in ("web", "names", "front", "native")))
            assert not over.wait(20) and steps(cli, "worker")["network"]["state"] == "not checked"
            for restarted in (box.host.nomad, agent):
                restarted.restart()
                takes_traffic(cli, "web")
            other = box.add_host()
            nomad.api.put(f"/v1/node/{box.host.nomad.node_id}/drain", {"DrainSpec": {"Deadline": 60 * SECOND}})
            eventually(lambda: not box.host.nomad.node()["DrainStrategy"], "the drain to end", timeout=PATIENCE)
            takes_traffic(new_cli(box, other), "web")
        finally:
            over.set()
    assert len(plans.result()) > 5 and not any(plans.result()), list(filter(None, plans.result()))
    said = [line for daemon in daemons for line in daemon.log.splitlines() if "no traffic" in line or "crashed" in line]
    assert said == []
