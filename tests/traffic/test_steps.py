"""The steps' edge cases, on made-up reads. The other files here have the real agents."""

import json
from dataclasses import replace

import pytest

from reconciler.model.address import Address, Dial
from reconciler.model.agent_settings import AgentSettings
from reconciler.model.allocation import NomadNode
from reconciler.model.entry import ConsulService, Entry, Layer
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.jobs.desired import desired_services
from reconciler.model.jobs.detailed_allocation import DetailedAllocation
from reconciler.model.network import Namespace, Network
from reconciler.model.payload import decoder
from reconciler.model.policy import Scope
from reconciler.model.read import Found
from reconciler.model.report import Report
from reconciler.model.traffic import TASK_WAS_DOWN, CheckState, Diagnosis, Instance, key_of
from reconciler.plan.traffic.way import follow
from tests.plan.world import World

NOW, SECOND, ID = 1_000_000, 10**9, "5f3c9a1e-0000-0000-0000-000000000000"
AT, ENTRY = Address("10.0.0.1", 8080), f"_nomad-task-{ID}-group-app-web-http"
CLIENT = NomadNode(id="n1", status="ready")


def event(kind, ago, **fields):
    return {"Type": kind, "Time": (NOW - ago) * SECOND, "DisplayMessage": kind, **fields}


def crash(ago):
    return [event("Terminated", ago), event("Restarting", ago, RestartReason="Restart within policy")]


def check(status, output="", kind="tcp", key="_nomad-check-1", changed=True):
    return CheckState("host1", key, status, "up", kind, "", ENTRY, "web", 1, 1 + changed, output)


def instance(*checks, state="running", events=None, declares=0, grace=0, catalog=None, dial=Dial.ACCEPTED, **fields):
    bound, udp = (frozenset(fields.pop(kind, ())) for kind in ("bound", "udp"))
    declared = {"Name": "up", "Type": "tcp", "CheckRestart": {"Limit": 1, "Grace": grace * SECOND}}
    written = {"Name": "web", "PortLabel": "http", "Checks": [declared] * declares}
    group = {"Name": "app", "Services": [written], "Tasks": [{"Name": "server", "Driver": "exec"}]}
    allocation = {
        "ID": ID,
        "TaskGroup": "app",
        "DesiredStatus": "run",
        "ClientStatus": state,
        "CreateTime": (NOW - 600) * SECOND,
        "TaskStates": {"server": {"State": state, "Events": events or [event("Started", 600)]}},
        "AllocatedResources": {"Shared": {"Ports": [{"Label": "http", "Value": AT.port, "HostIP": AT.host}]}},
        "Job": {"ID": "web", "Name": "web", "TaskGroups": [group]},
    }
    placed = decoder(DetailedAllocation)(json.dumps(allocation | fields))
    entry = Entry.of("host1", AT.host, ConsulService(ENTRY, "web", port=AT.port), tuple(Layer))
    host = Namespace(frozenset({"lo", "eth0"}), bound, udp)
    return Instance(
        Finding.on(entry, Verdict.KEEP, Reason.ALLOCATION_LIVE, ""),
        AgentSettings(),
        NOW,
        address=AT,
        listed=True,
        allocation=placed,
        client=CLIENT,
        declared=desired_services(placed, CLIENT).registrations[0],
        checks=Found(checks if catalog is None else catalog),
        agent_checks=Found(checks),
        network=Found(Network(dial, True, host, (host,))),
    )


def said(one):
    way = follow(one)
    finding = way.finding(way.failures[0]) if way.failures else None
    return f"{finding.reason}: {finding.detail}" if finding else ""


READY, FAILS = "_reconciler-ready-1", check("critical", "refused")
YOUNG, SLOW, CLOSED = [event("Started", 5)], [event("Started", 100)], {"dial": Dial.REFUSED}
QUIET = {
    "a check that has not run since its agent started": instance(check("critical"), catalog=[check("passing")]),
    "a check of a task that has just started": instance(FAILS, events=YOUNG, **CLOSED),
    "a task that is being placed": instance(state="pending", events=[event("Received", 5)], CreateTime=NOW * SECOND),
    "an allocation that stops": instance(FAILS, DesiredStatus="stop", **CLOSED),
    "a client that is away": replace(instance(FAILS), client=NomadNode(id="n1", status="down")),
    "a readiness check": instance(check("critical", "refused", key=READY), events=YOUNG),
    "a readiness check that the catalog lacks": instance(check("critical", "no", key=READY), catalog=[], events=YOUNG),
    "a readiness check that the agent has dropped": instance(catalog=[check("critical", key=READY)], events=YOUNG),
    "a slow replacement": instance(FAILS, events=SLOW, PreviousAllocation="old", **CLOSED),
    "a slow canary": instance(FAILS, events=SLOW, DeploymentStatus={"Canary": True}, **CLOSED),
    "a slow start within its grace": instance(FAILS, events=SLOW, declares=1, grace=120, **CLOSED),
    "a UDP task that has recovered": instance(
        events=[*crash(40), *crash(30), event("Started", 25)], udp=[8080], **CLOSED
    ),
    "a new check of an allocation that was not read": replace(
        instance(check("critical", "refused", changed=False)), allocation=None
    ),
    "a warning": instance(check("warning", "slow")),
    "a task that has recovered": instance(events=[*crash(40), *crash(30), event("Started", 25)]),
    "a task that has started again after one crash": replace(
        instance(events=[*crash(9), *YOUNG]), network=TASK_WAS_DOWN
    ),
    "a task that has recovered, since its port was due": replace(
        instance(check("passing"), events=[*crash(20), *crash(9), *YOUNG], declares=1), network=TASK_WAS_DOWN
    ),
    "an address that is not the host's to try": instance(dial=Dial.UNTRIED),
}
NAMED = {
    "check_failing: its readiness check hides it": instance(check("critical", "no", key=READY), udp=[8080], **CLOSED),
    "start the daemon on its host": instance(check("passing", key=READY), catalog=[check("critical", key=READY)]),
    'nothing listens on port 8080, and check "up"': instance(FAILS, **CLOSED),
    "listens only on loopback": instance(
        bound=[Address("127.0.0.1", 8080)], events=SLOW, PreviousAllocation="old", **CLOSED
    ),
    "Missing: kv.block(b)": instance(
        FAILS, state="pending", events=[event("Missing: kv.block(b)", 500), event("Alloc Unhealthy", 9)]
    ),
    "port_closed: ": instance(check("critical", "refused", key=READY), **CLOSED),
    'check "up" (tcp) has failed': instance(
        FAILS, events=SLOW, PreviousAllocation="old", DeploymentStatus={"Healthy": True}
    ),
    "create what its template lacks": instance(
        FAILS,
        state="pending",
        events=[event("Missing: kv.block(a)", 50)],
        PreviousAllocation="old",
        CreateTime=(NOW - 60) * SECOND,
    ),
    "check_missing: its job declares check": instance(declares=1),
    "check_missing: its job declares": instance(
        events=[*crash(900), *crash(601), event("Started", 600)], declares=1, dial=Dial.UNTRIED
    ),
    "check_missing: its job": instance(check("passing", key=READY), declares=1),
    "check_failing: nothing has ever reported to": instance(check("critical", kind="ttl", changed=False)),
    "nothing reports to it any more": instance(check("critical", "TTL expired (last output: ok)", "ttl")),
    "but the catalog lacks it, so it gets requests": instance(FAILS, catalog=[]),
    "but the agent does not run it": instance(catalog=[FAILS]),
    "listens only on loopback, at 127.0.0.1:8080": instance(bound=[Address("127.0.0.1", 8080)], **CLOSED),
    "check_failing: check": replace(instance(FAILS, events=YOUNG), passed_at=NOW - 1),
    "offered_without_task: ": instance(state="pending", events=[event("Started", 9), *crash(2)]),
    "task_restarting: task server is restarting": instance(
        check("critical", "refused", key=READY), state="pending", events=crash(2)
    ),
    "task_restarting: task server keeps": instance(FAILS, events=[*crash(20), *crash(9), *YOUNG]),
    "task_restarting: task server keeps restarting": replace(
        instance(events=[*crash(20), *crash(9), *YOUNG]), network=TASK_WAS_DOWN
    ),
    "task_restarting: task server keeps restarting, last": instance(
        events=[*crash(20), *crash(9), *YOUNG], declares=1, dial=Dial.UNTRIED
    ),
}


@pytest.mark.parametrize("case", QUIET)
def test_what_is_no_fault_has_no_finding(case):
    assert said(QUIET[case]) == ""


@pytest.mark.parametrize("words", NAMED)
def test_a_fault_is_named(words):
    assert words in said(NAMED[words])


def test_a_job_s_words_give_away_no_password_and_offer_no_command():
    message = "cannot get https://bob:hunter2@files/app.zip?key=hunter2 `consul leave`"
    detail = said(instance(FAILS, state="pending", events=[event(message, 50)]))
    assert "https://files/app.zip" in detail and "hunter2" not in detail and "`consul leave`" not in detail


def test_no_token_is_blamed_where_acls_are_off():
    for one in (instance(FAILS, catalog=[check("passing")]), instance(declares=1)):
        assert "token" in said(one) and "token" not in said(replace(one, agent=AgentSettings(acls=False)))


def test_only_a_port_that_was_seen_takes_traffic():
    assert [follow(instance(dial=d)).takes_traffic for d in (Dial.ACCEPTED, Dial.UNTRIED, Dial.REFUSED)] == [
        True,
        None,
        False,
    ]


@pytest.mark.parametrize("verdict", [Verdict.REMOVE, Verdict.HOLD])
def test_an_old_diagnosis_never_hides_what_a_later_pass_decided(verdict):
    way = follow(instance(FAILS))
    old = way.finding(way.failures[0])
    later = replace(way.instance.finding, verdict=verdict, reason=Reason.ALLOCATION_FINISHED)
    for findings in ((later,), ()):
        report = Report(Scope.NODE, findings, observation=World().observation())
        assert Diagnosis({key_of(old): old}).added_to(report).findings == findings
