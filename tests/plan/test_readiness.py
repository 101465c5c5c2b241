"""The cases of readiness checks that take a driver, a proxy or a host that cannot run here."""

import msgspec
import pytest

from reconciler.model.allocation import Allocation, NomadNode, TaskState
from reconciler.model.entry import SERVICE_MAINTENANCE, SIDECAR_SUFFIX, ConsulService, Entry, HealthCheck, Layer
from reconciler.model.jobs.job import Job, Task, TaskGroup
from reconciler.model.memory import Memory, Placed
from reconciler.model.observation import NomadView, Observation
from reconciler.model.policy import Policy
from reconciler.model.processes import ProcessTable, Shown
from reconciler.model.read import Found
from reconciler.plan.readiness import waits_for_task, without_checks

KEY = "11111111-2222-3333-4444-555555555555"
ID = f"_nomad-task-{KEY}-group-app-web-http"
EMPTY = ProcessTable()


def entry(entry_id=ID, **fields):
    service = ConsulService.of(
        msgspec.Raw(msgspec.json.encode({"ID": entry_id, "Service": "web", "Port": 80} | fields))
    )
    return Entry.of("host", "127.0.0.1", service, (Layer.AGENT,))


def nomad_says(state, driver):
    group = TaskGroup(name="app", tasks=(Task(name="server", driver=driver),))
    allocation = Allocation(
        id=KEY,
        node_id="n",
        task_group="app",
        desired_status="run",
        client_status="running",
        reported={"server": TaskState(state)},
        job=Job(id="web", name="web", task_groups=(group,)),
    )
    node = NomadNode(id="n", attributes={"driver.docker.runtimes": "runc"})
    return Observation(0, "dc1", (), Memory(), nomad=NomadView(Found(1), Found({"n": node}), {KEY: Found(allocation)}))


def test_the_mesh_and_other_people_s_services_get_none():
    sidecar = entry(ID + SIDECAR_SUFFIX, Kind="connect-proxy")
    assert without_checks([entry(), sidecar], [], Policy()) == []
    assert without_checks([entry(Kind="ingress-gateway"), entry("billing")], [], Policy()) == []


def test_maintenance_mode_is_no_check_of_its_own():
    maintenance = HealthCheck("host", SERVICE_MAINTENANCE + ID, "critical", service_id=ID)
    assert [each.id for each in without_checks([entry()], [maintenance], Policy())] == [ID]


@pytest.mark.parametrize(
    ("state", "driver", "table", "waits"),
    [
        ("running", "docker", EMPTY, True),
        ("running", "raw_exec", EMPTY, True),
        ("running", "kata", EMPTY, False),
        ("running", "docker", None, False),
        ("running", "docker", ProcessTable(has_containers=False), False),
        ("running", "docker", ProcessTable(chrooted=frozenset({"7:1"})), False),
        ("running", "raw_exec", ProcessTable(orphans=frozenset({"7:1"})), False),
        ("pending", "kata", None, True),
        ("pending", "docker", ProcessTable({KEY: {"": frozenset({"7:1"})}}), False),
        ("dead", "docker", EMPTY, False),
    ],
)
def test_nomad_is_overruled_only_by_a_table_that_would_show_the_task(state, driver, table, waits):
    assert waits_for_task(entry(), table, nomad_says(state, driver)) is waits


def test_without_nomad_a_task_that_may_hide_counts_as_running():
    memory = Memory(placed={KEY: Placed({"server": Shown.NOT_SURELY}, started=True)})
    assert waits_for_task(entry(), EMPTY, None)
    assert not waits_for_task(entry(), None, None)
    assert not waits_for_task(entry(), EMPTY, Observation(0, "dc1", (), memory))
