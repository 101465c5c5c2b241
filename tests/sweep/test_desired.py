"""The desired side, against what real Nomad registers."""

import pytest

from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.jobs.desired import desired_services
from reconciler.model.payload import decoder
from tests.support.observer import Observer
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually, retry_unless

SLEEP = ["/bin/sleep", "600"]
TAGS = [
    "${NOMAD_ALLOC_ID} ${NOMAD_SHORT_ALLOC_ID} ${NOMAD_ALLOC_NAME} ${NOMAD_ALLOC_INDEX}",
    "${NOMAD_JOB_ID} ${NOMAD_JOB_NAME} ${NOMAD_GROUP_NAME} ${NOMAD_NAMESPACE} ${NOMAD_DC} ${NOMAD_REGION}",
    "${node.unique.id} ${node.unique.name} ${node.datacenter} ${node.class} ${node.region}",
    "${attr.kernel.name} ${attr.unique.network.ip-address} ${meta.rack}",
    "${NOMAD_PORT_http} ${NOMAD_ADDR_http} ${NOMAD_IP_http} ${NOMAD_HOST_PORT_http} ${NOMAD_PORT_admin_ui}",
    "${NOMAD_META_tier} ${NOMAD_META_TIER} ${NOMAD_META_owner} ${NOMAD_META_where} ${NOMAD_META_with_dash}",
    "${NOMAD_TASK_NAME} ${NOMAD_CPU_LIMIT} ${NOMAD_MEMORY_LIMIT} ${COLOUR} ${unknown} $NOMAD_DC",
]
META = {"version": "${NOMAD_META_version}", "node": "${node.unique.name}"}


def shop(version, *more_tags):
    def described(name, port="http"):
        return service(name, port, Tags=[*TAGS, *more_tags], Meta=META, CanaryTags=["canary-${NOMAD_ALLOC_INDEX}"])

    tasks = [
        task(
            "web server",
            services=[described("${JOB}-${TASKGROUP}-${COLOUR}"), service("ui", "admin-ui", CanaryMeta={"new": "yes"})],
            tcp=("http", "admin-ui"),  # Or `plan` reports the closed ports once the task has had its time to start.
            Env={"COLOUR": "blue-${meta.rack}", "VERSION": version},
            Meta={"tier": "task"},
        ),
        task("logs", services=[described("logs-${NOMAD_TASK_NAME}-${NOMAD_META_tier}", None)], command=SLEEP),
        task("agent", services=[service("agent")], command=SLEEP, Lifecycle={"Hook": "poststart", "Sidecar": True}),
        task("init", services=[service("init")], command=["/bin/true"], Lifecycle={"Hook": "prestart"}),
        task("last", services=[service("last")], command=["/bin/true"], Lifecycle={"Hook": "poststop"}),
    ]
    app = group(
        tasks=tasks,
        services=[described("${NOMAD_JOB_NAME}-${NOMAD_ALLOC_INDEX}")],
        ports=("http", "admin-ui"),
        count=2,
        Meta={"tier": "group", "where": "${node.datacenter}"},
        Update={"Canary": 1, "MaxParallel": 1, "HealthCheck": "task_states", "MinHealthyTime": 1},
    )
    return job("shop", app, Meta={"owner": "job", "tier": "job", "version": version, "with-dash": "x"})


@pytest.fixture(scope="module")
def box(new_module_sandbox, nomad_version):
    return new_module_sandbox(nomad_version=nomad_version, client_config={"client": {"meta": {"rack": "r7"}}})


def test_desired_services_equal_what_nomad_registers(box, new_cli):
    pool = ["${node.pool}"] * (box.nomad.version >= (1, 11))  # 1.6.3 does not interpolate it.
    box.run_job(shop("1", *pool))
    box.nomad.submit(shop("2", *pool))
    stubs = box.nomad.wait_for(shop("2"), "running", 3)
    observer, node = Observer(box.host.consul), NomadNode.model_validate(box.host.nomad.node())

    def equal():
        desired = {}
        for stub in stubs:
            allocation = decoder(Allocation)(box.nomad.api.request("GET", f"/v1/allocation/{stub['ID']}"))
            found = desired_services(allocation, node)
            retry_unless(not found.unresolved, found.unresolved)
            desired |= {
                r.id: (r.service.name, list(r.service.tags), r.service.meta | {"external-source": "nomad"})
                for r in found.registrations
                if r.task not in {"init", "last"}
            }
        real = {k: (s["Service"], s["Tags"], s["Meta"]) for k, s in observer.agent().items() if "-task-" in k}
        retry_unless(desired == real, (desired, real))
        return real

    real = eventually(equal, "the desired services to equal the real ones", timeout=30)
    assert len(real) == 15
    assert sum(tags == ["canary-0"] for _, tags, _ in real.values()) == 3

    def all_declared():
        findings = [f for f in new_cli(box)("plan", "--json").findings.values() if f["allocation"]]
        assert not [finding for finding in findings if finding["verdict"] == "remove"]
        retry_unless({(f["verdict"], f["detail"]) for f in findings} == {("keep", "allocation running")}, findings)
        return len(findings) == 15

    eventually(all_declared, "lifecycle tasks that do not run to be neither missing nor stale")


def test_a_service_that_nomad_failed_to_register_is_missing_and_one_named_by_a_template_is_not(box, new_cli):
    secret = {"EmbeddedTmpl": "NAME=from-template", "DestPath": "local/env", "Envvars": True}
    hidden = job("hidden", group(tasks=[task(services=[service("${NAME}")], Env={"NAME": "x"}, Templates=[secret])]))
    [unresolved] = box.entries(*box.run_job(hidden))
    box.consul.revoke(box.host.nomad.consul_token)
    native = group("native", tasks=[task(services=[service("native", Provider="nomad")])])
    late = job("late", group(tasks=[task(services=[service("late")])]), native)
    box.nomad.submit(late)
    box.nomad.wait_for(late, "running", 2)

    result = new_cli(box)("sync", "--json")
    assert [f["service"] for f in result.findings.values() if f["verdict"] == "missing"] == ["late"]
    assert (result.code, result.findings[unresolved]["detail"]) == (0, "allocation running")
    assert not Observer(box.host.consul).client.catalog.service("late")[1]
