"""A daemon behind two proxies, and allocations whose entries only it can remove."""

import json
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from uuid import uuid4

from reconciler.sandbox.consul import NOMAD_POLICY
from tests.support.cli import Cli
from tests.support.cluster_scope import config, entry_id
from tests.support.policies import policy
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import group, job, task
from tests.support.sandbox.simulated import SimulatedHosts
from tests.support.wait import eventually

SCOPES = ("node", "cluster")
STREAM = "^GET /v1/event/stream"
ALLOCATION_LISTS = r"^GET /v1/(node/[^/]+/)?allocations"
SEARCH = r"^GET /v1/nodes\?.*filter="
# The wait between two subscriptions doubles from 0.1 s, so this many take minutes.
_FEW_SUBSCRIPTIONS = 12
_SERVICE = "leftover"
_ON_A_TIMER = re.compile(f"/v1/status/leader|/v1/session/renew/|{STREAM}")


@dataclass(frozen=True)
class Running:
    id: str
    job: dict
    node: str
    entry: str
    end: Callable[[], None]  # Returns once Nomad's leader has it `complete`. The entry stays.


class Hosts:
    """Node scope gets allocations on the sandbox's real host, and cluster scope on the first of some simulated ones."""

    def __init__(self, box, simulated=3):
        self.box, self._simulated = box, SimulatedHosts(box)
        self._simulated.add(simulated)
        # Nomad's own sweep must not see these entries, or it might take them first.
        hidden = f'{NOMAD_POLICY}\nservice "{_SERVICE}" {{ policy = "deny" }}'
        box.host.nomad.use_consul_token(box.consul.create_token(hidden))
        box.host.nomad.restart()
        box.consul.keep_ghosts(box.host.consul, _SERVICE)

    def run(self, scope):
        return self._run_real() if scope == "node" else self._run_simulated()

    def _run_real(self):
        box, name = self.box, f"waits-{uuid4().hex[:8]}"
        end_file = box.folder / name
        waits = task(command=["/bin/sh", "-c", f"until [ -e {end_file} ]; do sleep 0.1; done"])
        [allocation] = box.run_job(batch := job(name, group(tasks=[waits], ports=()), host=box.host.name, Type="batch"))
        box.host.consul.register(entry := entry_id(allocation["ID"]), _SERVICE)

        def end():
            end_file.touch()
            box.nomad.wait_for(batch, "complete")

        return Running(allocation["ID"], batch, box.host.name, entry, end)

    def _run_simulated(self):
        [placed] = self._simulated.run(self._simulated.nodes[:1])
        return Running(
            placed.id,
            {"ID": placed.service},
            placed.node.name,
            placed.entry,
            lambda: self._simulated.complete([placed]),
        )

    def listed(self, running):
        return running.entry in self.box.consul.catalog(running.node)

    def withdraw(self, running):
        if running.entry in self.box.host.consul.services():
            self.box.host.consul.api.put(f"/v1/agent/service/deregister/{running.entry}")
        self.box.consul.api.put("/v1/catalog/deregister", {"Node": running.node, "ServiceID": running.entry})


class Follower(ExitStack):
    """It has the shipped policies and the `rules` given, and speaks to Nomad's server unless `nomad` is given."""

    def __init__(self, hosts, scope, *, nomad=None, consul_rules="", nomad_rules="", runner=Cli):
        super().__init__()
        self.hosts, self.scope, box = hosts, scope, hosts.box
        self.consul = self.enter_context(Proxy(box.host.consul))
        self.nomad = self.enter_context(Proxy(nomad or box.nomad.server))
        self.streams = self.nomad.streams
        self.consul_token = box.consul.create_token(f"{policy(f'consul-{scope}')}\n{consul_rules}")
        self.nomad_token = box.nomad.create_token(f"{policy('nomad-read')}\n{nomad_rules}")
        env = {"CONSUL_HTTP_ADDR": self.consul.url, "CONSUL_HTTP_TOKEN": self.consul_token.secret}
        env |= {"NOMAD_ADDR": self.nomad.url, "NOMAD_TOKEN": self.nomad_token.secret}
        self.cli = self.enter_context(closing(runner(box, env=env | {"CONSUL_RECONCILER_LOG_LEVEL": "debug"})))

    def run(self):
        running = self.hosts.run(self.scope)
        self.callback(self.hosts.withdraw, running)
        return running

    def start(self, *flags, interval="1h", settings="", env=None):
        # A lock of its own, since a daemon that is killed leaves its session behind.
        own = config(self.cli, f'{settings}\n[cluster]\nlock_key = "consul-reconciler/leader/{uuid4()}"\n')
        self.daemon = self.cli.daemon("--scope", self.scope, "--interval", interval, *own, *flags, env=env)
        if self.scope == "cluster":
            eventually(lambda: "audit done" in self.daemon.log, "the audit that follows the first pass")
        if interval == "1h":
            self.settle()
        return self.daemon

    def settle(self, seconds=0.7):
        """Waits until the daemon has asked nothing for a while, but for what it asks on a timer."""

        def asked():
            return sum(not _ON_A_TIMER.search(str(r)) for r in (*self.consul.requests, *self.nomad.requests))

        def quiet():
            before = asked()
            time.sleep(seconds)
            return asked() == before

        eventually(quiet, "the daemon to stop asking", interval=0)

    def subscribed(self):
        eventually(lambda: len(self.streams.open) == 1, "one open event stream")

    def removes(self, running, times=1):
        def removals():
            return sum("deregistered" in line and running.entry in line for line in self.daemon.log.splitlines())

        eventually(lambda: removals() >= times and not self.hosts.listed(running), "the daemon to remove the entry")

    def removes_on_an_event(self, running):
        """No list of allocations is read or watched meanwhile, so the news came on the stream."""
        self.subscribed()
        assert self.hosts.listed(running)
        lists, events = self.nomad.count(ALLOCATION_LISTS), self.streams.counts["passed"]
        with_removal = []

        def witness(request, forward):
            with_removal.append(self.nomad.count(ALLOCATION_LISTS))
            return forward()

        self.consul.on("^PUT /v1/(txn|agent/service/deregister/)", witness)
        running.end()
        self.removes(running)
        assert with_removal[0] == lists and self.streams.counts["passed"] > events

    def does_without_the_stream(self):
        running = self.run()
        self.start()
        eventually(lambda: self.nomad.count(f"{ALLOCATION_LISTS}.*index="), "a blocking query")
        self.settle()
        running.end()
        self.removes(running)
        self.settle()
        self.is_well()
        assert self.streams.counts["passed"] == 0
        assert 0 < self.nomad.count(STREAM) <= _FEW_SUBSCRIPTIONS

    def is_well(self):
        eventually(lambda: json.loads(self.daemon.health()[1])["status"] == "ok", "/health to be ok")
        assert "Traceback" not in self.daemon.log
