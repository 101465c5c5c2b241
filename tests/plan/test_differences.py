"""What counts as a difference from the job. tests/scenarios/test_unreachable_services.py has the real agents."""

from dataclasses import replace

import pytest
from msgspec import structs

from reconciler.model.address import Address
from reconciler.model.allocation import DeploymentStatus, NetworkStatus
from reconciler.model.entry import Layer
from reconciler.model.observation import SETTLE_TIME
from reconciler.model.read import Absent, Found
from reconciler.plan.differences import find_differences
from reconciler.plan.planner import gather_evidence, plan
from tests.plan.world import CLUSTER, DOWN, IP, NOW, RUNS, World, allocation, client, entry, entry_id, port, table

HERE, INSIDE = Address(IP, port()), Address("172.26.64.2", port())


def judged(world, lasted=SETTLE_TIME, processes=RUNS):
    observation = world.but(processes=processes).observation()
    [evidence] = gather_evidence(observation, world.policy)
    observation = replace(observation, differences=dict.fromkeys(find_differences(evidence), NOW - lasted))
    return {f.service: f"{f.verdict} {f.reason}" for f in plan(observation, world.policy).findings}


def running(service, driver="raw_exec", **fields):
    read = allocation(Services=[{"Name": "web", "PortLabel": "http", **service}], Driver=driver)
    return Found(structs.replace(read.value, **fields))


CANARY = {"deployment_status": DeploymentStatus(canary=True)}
BRIDGED = {"network_status": NetworkStatus(INSIDE.host)}
CASES = {
    "tags in another order": (running({"Tags": ["a", "b"]}), {"tags": ["b", "a"]}, False),
    "a tag less": (running({"Tags": ["a", "b"]}), {"tags": ["a"]}, True),
    "a tag more": (running({}), {"tags": ["a"]}, True),
    "a variable's old value": (running({"Tags": ["[a]-${meta.rack}"]}), {"tags": ["[a]-r1"]}, False),
    "other text around a variable": (running({"Tags": ["*-${meta.rack}"]}), {"tags": ["a-r1"]}, True),
    "overridden tags": (running({"Tags": ["a"], "EnableTagOverride": True}), {"tags": ["b"]}, False),
    "a canary": (running({"Tags": ["a"], "CanaryTags": ["c"]}, **CANARY), {"tags": ["c"]}, False),
    "a canary with no tags of its own": (running({"Tags": ["a"]}, **CANARY), {"tags": ["a"]}, False),
    "a promoted canary": (running({"Tags": ["a"], "CanaryTags": ["c"]}), {"tags": ["c"]}, True),
    "another port": (running({}), {"at": Address(IP, 81)}, True),
    "another address": (running({}), {"at": INSIDE}, True),
    "a container's own address": (running({}, "docker"), {"at": Address(INSIDE.host, 80)}, False),
    "another port of a container's host": (running({}, "docker"), {"at": Address(IP, 81)}, True),
    "a container in host mode": (running({"AddressMode": "host"}, "docker"), {"at": INSIDE}, True),
    "driver mode": (running({"AddressMode": "driver"}, "docker"), {"at": Address(IP, 81)}, False),
    "the allocation's address": (running({"AddressMode": "alloc"}, **BRIDGED), {"at": INSIDE}, False),
    "not the allocation's address": (running({"AddressMode": "alloc"}, **BRIDGED), {}, True),
    "an allocation that reports no address": (running({"AddressMode": "alloc"}), {"at": INSIDE}, False),
    "the job's address": (running({"Address": INSIDE.host}), {"at": INSIDE}, False),
    "not the job's address": (running({"Address": INSIDE.host}), {}, True),
    "an address from a variable": (running({"Address": "${attr.public}"}), {"at": INSIDE}, False),
    "an allocation that is stopping": (running({}, desired_status="stop"), {"tags": ["a"]}, False),
}


@pytest.mark.parametrize(("read", "registered", "differs"), CASES.values(), ids=CASES)
def test_an_entry_differs_only_where_the_job_says_what_it_should_be(read, registered, differs):
    world = World(read, layers=(), others=(entry(entry_id(), **{"at": HERE} | registered),))
    assert judged(world) == {"web": "keep service_differs" if differs else "keep allocation_live"}


@pytest.mark.parametrize(
    ("world", "at_first", "then"),
    [
        (World(layers=(Layer.AGENT,)), {"web": "keep allocation_live"}, "missing not_in_catalog"),
        (World(allocation(Services=[])), {"web": "keep allocation_live"}, "keep service_undeclared"),
        (World(at=INSIDE), {"web": "keep allocation_live"}, "keep service_differs"),
        (World(layers=(), on_agent=Absent()), {}, "missing not_registered"),
    ],
)
def test_a_difference_counts_only_once_it_has_lasted(world, at_first, then):
    assert (judged(world, lasted=SETTLE_TIME - 0.1), judged(world)) == (at_first, {"web": then})


def test_a_name_from_older_meta_stands_for_the_service_until_the_new_name_is_registered():
    old, new = (entry(entry_id(service=name), name) for name in ("api-blue", "api-green"))
    world = World(allocation(service="api-${meta.colour}"), (client(meta={"colour": "green"}),), layers=())

    def with_entries(*entries):
        observation = world.but(others=entries).observation()
        node = replace(observation.nodes[0], on_agent={new.id: Absent()} if new not in entries else {})
        return {f.service: f.reason for f in plan(replace(observation, nodes=(node,)), world.policy).findings}

    assert with_entries(old) == {"api-blue": "allocation_live"}
    assert with_entries() == {"api-green": "not_registered"}
    both = judged(world.but(others=(old, new)))
    assert both == {"api-blue": "keep service_undeclared", "api-green": "keep allocation_live"}


def test_a_host_is_lost_only_if_both_say_so_and_its_entries_go_only_once_its_node_is_purged():
    lost = World(allocation("unknown"), (client("disconnected"),), dead_since=7, policy=CLUSTER)
    assert lost.verdict_after_grace() == "keep host_lost"
    assert lost.but(dead_since=None).verdict() == lost.but(clients=(client(),)).verdict() == "keep allocation_live"

    purged = lost.but(clients=())
    assert (purged.verdict(), purged.verdict_after_grace()) == ("hold unconfirmed", "remove host_dead")
    for doubt in ({"dead_since": None}, {"clients": DOWN}, {"whole": False}, {"clients": (client(key="n2"),)}):
        assert not purged.but(**doubt).verdict_after_grace().startswith("remove")


def test_a_dead_task_that_its_living_client_calls_running_is_reported_once_that_has_lasted():
    assert judged(World(), processes=table()) == {"web": "keep allocation_stuck"}
    assert judged(World(), lasted=0, processes=table()) == {"web": "keep allocation_live"}
    restarting, may_hide = World(allocation(task="pending")), World(allocation(Driver="virt"))
    for world in (restarting, may_hide, World(ports={4646, port()}), World(elsewhere=("n1",))):
        assert judged(world, processes=table()) == {"web": "keep allocation_live"}
