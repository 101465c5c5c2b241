"""/v1/status is built in a thread while passes go on."""

import asyncio
import json

from aiohttp.test_utils import make_mocked_request

from reconciler.config.settings import Settings
from reconciler.daemon.status import DaemonStatus
from reconciler.daemon.web import endpoints
from reconciler.daemon.web.metrics import Metrics
from reconciler.daemon.web.pause_key import PauseKey
from reconciler.model.memory import Memory
from reconciler.model.mode import FleetCount
from reconciler.model.observation import ConsulNode, Observation
from reconciler.model.policy import Scope
from reconciler.model.report import Report


def test_a_pass_that_ends_while_the_page_is_built_changes_nothing_in_it(monkeypatch):
    def record(node, others):
        observation = Observation(0, "dc1", (ConsulNode(node),), Memory(), others=others)
        status.record(Report(Scope.CLUSTER, observation=observation))

    def overview(_settings, seen, *_):
        record("c", FleetCount(nodes=frozenset("ab")))
        return [node.name for node in seen.report.observation.nodes]

    status = DaemonStatus()
    record("a", None)
    record("b", FleetCount(nodes=frozenset("a")))
    monkeypatch.setattr(endpoints, "overview", overview)
    pause = PauseKey(None, asyncio.Event(), 0)
    handlers = endpoints._Handlers(Settings(status_page=True), status, Metrics(status), pause, [])

    async def ask():
        return await handlers.status(make_mocked_request("GET", "/v1/status"))

    assert json.loads(asyncio.run(ask()).text) == ["a", "b"]
    assert [node.name for node in status.report.observation.nodes] == ["a", "b", "c"]
