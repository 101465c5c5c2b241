from dataclasses import replace

import pytest

from reconciler.model.address import Address
from reconciler.model.observation import Declared, DeclaredService
from reconciler.model.read import Found
from reconciler.plan.planner import plan
from tests.plan.world import IP, World, entry

PARENT = entry("_reconciler-web", at=Address(IP, 80))
SIDECAR = entry("_reconciler-web-sidecar-proxy", at=Address(IP, 81), kind="connect-proxy")


@pytest.mark.parametrize(("ports", "verdicts"), [({80}, ["hold", "hold"]), (set(), ["remove", "remove"])])
def test_a_stopped_tasks_sidecar_stays_for_as_long_as_its_parent_serves(ports, verdicts):
    world = World(layers=(), others=(PARENT, SIDECAR), ports=ports)
    stopped = {each.id: DeclaredService("web", Found(False)) for each in (PARENT, SIDECAR)}
    seen = replace(world.observation(), declared=Declared(stopped, whole=True))
    assert [finding.verdict for finding in plan(seen, world.policy).findings] == verdicts
