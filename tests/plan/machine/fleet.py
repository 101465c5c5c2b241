"""What is true of a small fleet, and how Nomad and Consul change it. Nothing here knows of the planner."""

from dataclasses import dataclass, field, replace

HEARTBEAT = 20  # How long the servers wait for a client.
SWEEP_DELAY = 60  # A client that has just started leaves alone the entries that it does not know.

# A `kata` container has no process on the host.
DRIVERS = ("raw_exec", "docker", "exec", "kata")
# A TCP or UDP socket on the host, either behind NAT, a container's own address, or no port.
SHAPES = ("tcp", "udp-nat", "none", "nat", "bridge", "udp")
# Where a deregistered entry stays: Nomad's token cannot remove it, or the agent's token for it is revoked.
LEAKS = ("agent", "catalog", "nowhere")


@dataclass(eq=False)
class Host:
    name: str
    ip: str
    foreign: bool = False  # Another Nomad cluster's, in the same Consul.
    consul_server: bool = False
    on: bool = True
    boot: int = 1
    client_since: float | None = 0  # None while its Nomad client is down.
    client_ran: bool = True  # In this boot.
    wipes: int = 0
    cut_off: bool = False  # From Nomad's servers.
    heard_at: float = 0
    ignores_servers: bool = False  # Their index went back.
    reports: bool = True  # False for a client that never tells the servers of a task's end.
    gossip_lost_at: float | None = None
    has_serf_health: bool = True
    hidden: bool = False  # Its process table.
    cgroups: bool = False  # For `raw_exec`, as on newer Nomads.
    offers_kata: bool = False
    client_elsewhere: bool = False  # Its Nomad client and tasks are on another machine than its Consul agent.
    strays: set = field(default_factory=set)  # Processes that only look like a task whose executor was killed.
    leak: str = "agent"
    agent: set = field(default_factory=set)  # Entries: (task, service), or (None, "nomad-client").
    catalog: set = field(default_factory=set)
    token_works: bool = True  # Nomad's for Consul.
    revoked: set = field(default_factory=set)  # Entries that the agent cannot write or delete in the catalog.

    @property
    def node(self):
        return f"{self.name}-{self.wipes}"

    @property
    def client_up(self):
        return self.client_since is not None

    @property
    def connected(self):
        return self.client_up and not self.cut_off and not self.foreign


@dataclass(eq=False)
class Task:
    """An allocation with one task and one service."""

    number: int
    host: Host
    driver: str
    shape: str
    port: int
    lingers: bool  # A long `shutdown_delay`.
    waits: bool = False  # It has `disconnect`, so it becomes unknown, not lost.
    has_check: bool = True  # On the agent. The catalog keeps a check for as long as its entry.
    node: str = ""  # Its login token names this.
    service: str = "web"  # As its client has it.
    process: str | None = None
    executor: bool = False
    mounted: bool = False
    listens: bool = False
    client_has: bool = True
    ended: bool = False  # Its client will not start it again.

    @property
    def runs(self):
        return self.process is not None

    @property
    def address(self):
        if self.shape == "bridge":
            return f"172.26.64.{self.number + 2}", self.port
        return self.host.ip, 0 if self.shape == "none" else self.port

    @property
    def has_socket(self):
        return self.runs and self.listens and self.shape in {"tcp", "udp"}

    @property
    def accepts(self):
        return self.runs and self.listens and self.shape in {"tcp", "nat", "bridge"}

    @property
    def takes_datagrams(self):
        return self.runs and self.listens and self.shape in {"udp", "udp-nat"}

    @property
    def named_in_table(self):
        """By its mounts, its cgroup, or the executor above it."""
        return self.runs and self.driver != "kata" and (self.executor or self.host.cgroups or self.driver != "raw_exec")

    @property
    def orphaned(self):
        return self.runs and self.driver == "raw_exec" and not self.named_in_table


@dataclass(frozen=True)
class Record:
    """What the servers have of an allocation."""

    node: str
    status: str = "running"
    desired: str = "run"
    service: str = "web"

    @property
    def finished(self):
        return self.status in {"complete", "failed"}


CLIENT_ENTRY = (None, "nomad-client")


class Fleet:
    def __init__(self):
        self.now, self.index, self._processes = 1000.0, 100, 0
        self.hosts = [Host("a", "10.0.0.1"), Host("b", "10.0.0.2"), Host("other", "10.0.0.3", foreign=True)]
        self.tasks, self.records, self.nodes = [], {}, {}  # `nodes` has a host and a status by node ID.
        self._snapshot = ({}, {}, 1)
        for host in self.hosts:
            self._register(host, CLIENT_ENTRY)
        self.wait(0)

    def on(self, host):
        return [task for task in self.tasks if task.host is host]

    def status(self, node):
        return self.nodes.get(node, (None, None))[1]

    def given_up(self, task):
        record = self.records.get(task)
        if task.host.foreign or (record and record.finished):
            return False
        return record is None or record.status == "lost"

    def live(self, task):
        return task in self.records and self.records[task].status in {"running", "unknown"}

    def abandoned(self, task):
        """Unknown for ever, because its node was purged."""
        return self.live(task) and self.records[task].node not in self.nodes

    def port_given_away(self, task):
        return any(other is not task and other.address == task.address and self.live(other) for other in self.tasks)

    # Jobs and tasks.

    def start(self, host, driver="raw_exec", shape="tcp", *quirks):
        if not (host.client_up if host.foreign else host.connected and self.status(host.node) == "ready"):
            return
        host.ignores_servers = False  # It takes new work only once the index has caught up.
        host.offers_kata |= driver == "kata"
        if driver == "raw_exec":  # It has no network of its own.
            shape = {"nat": "tcp", "bridge": "tcp", "udp-nat": "udp"}.get(shape, shape)
        taken = {task.port for task in self.on(host) if self.live(task) or host.foreign}
        free = [task.port for task in self.on(host) if task.port not in taken and "old-port" in quirks]
        task = Task(len(self.tasks), host, driver, shape, [20000 + len(self.tasks), *free][-1], "lingers" in quirks)
        task.node, task.waits = host.node, "waits" in quirks
        self.tasks.append(task)
        if not host.foreign:
            self.records[task] = Record(host.node)
        self._launch(task)

    def stop(self, task):
        unknown = task in self.records and self.records[task].status == "unknown"
        self._update(task, desired="stop", **{"status": "lost"} if unknown else {})

    def rename(self, task):
        """An update in place: the servers have the new service before the client does."""
        if self.live(task) and self.records[task].desired == "run":
            self._update(task, service="api" if self.records[task].service == "web" else "web")

    def purge(self, task):
        self.records.pop(task, None)

    def kill(self, task):
        task.process, task.ended = None, True
        if task.host.client_up and task.client_has:
            self._end(task)

    def restart(self, task):
        if task.host.client_up and task.client_has and not task.ended:
            self._launch(task)

    def kill_executor(self, task):
        task.executor = False

    def drop_check(self, task):
        task.has_check = False

    def close_socket(self, task):
        task.listens = False

    def disown(self, task):
        """After a restore, a client can drop an allocation and leave its task running."""
        if task not in self.records and task.host.connected:
            task.client_has = task.mounted = False

    # The servers.

    def collect(self):
        self.records = {task: record for task, record in self.records.items() if self.live(task)}

    def collect_nodes(self):
        self.collect()
        self.nodes = {node: known for node, known in self.nodes.items() if known[1] == "ready"}

    def snapshot(self):
        self._snapshot = (dict(self.records), dict(self.nodes), self.index)

    def restore(self):
        """With no snapshot, the servers are rebuilt empty."""
        records, nodes, self.index = self._snapshot
        self.records, self.nodes = dict(records), dict(nodes)
        for host in self.hosts:
            host.ignores_servers, host.heard_at = host.client_up, self.now

    # Hosts.

    def partition(self, host):
        host.cut_off = True

    def lose_gossip(self, host):
        if host.gossip_lost_at is None:
            host.gossip_lost_at = self.now

    def lose_serf_health(self, host):
        host.has_serf_health = host.has_serf_health and host.gossip_lost_at is None

    def heal(self, host):
        host.cut_off = False
        if host.on:
            host.gossip_lost_at, host.has_serf_health = None, True

    def hang_reports(self, host):
        host.reports = False

    def crash_client(self, host):
        host.client_since = None

    def start_client(self, host):
        if host.on and not host.client_up:
            host.client_since, host.client_ran, host.ignores_servers = self.now, True, False
            host.reports = True
            self._register(host, CLIENT_ENTRY)
            for task in self.on(host):
                if task.client_has and not task.ended:  # Group services return before it has reached a server.
                    self._register(host, (task, task.service))
            self._sync(host)

    def wipe_client(self, host):
        """It returns with a new node ID, and its tasks run on."""
        self.crash_client(host)
        host.wipes += 1
        for task in self.on(host):
            task.client_has = task.mounted = False
        self.start_client(host)

    def power_cut(self, host):
        host.on, host.client_since, host.strays = False, None, set()
        self.lose_gossip(host)
        for task in self.on(host):
            task.process, task.executor, task.mounted = None, False, False

    def power_on(self, host):
        """Consul returns with its saved entries. Nomad does not yet."""
        if not host.on:
            host.on, host.boot, host.client_ran = True, host.boot + 1, False
            self.heal(host)

    def reboot(self, host):
        self.power_cut(host)
        self.power_on(host)

    def promote(self, host):
        host.consul_server = True

    def use_cgroups(self, host):
        host.cgroups |= not self.on(host)

    def offer_kata(self, host):
        host.offers_kata = True

    def share_agent(self, host):
        host.client_elsewhere |= not self.on(host)

    def nohup(self, host):
        self._processes += 1
        host.strays.add(f"{self._processes}:{self._processes}")

    def hide(self, host):
        host.hidden = True

    def reveal(self, host):
        host.hidden = False

    def leak(self, host, where):
        host.leak = where

    def revoke(self, host):
        host.token_works = False
        host.revoked |= host.agent

    def renew(self, host, *quirks):
        """The agent keeps the old token for what it already has."""
        host.token_works = True
        if "client-too" in quirks:
            host.revoked.discard(CLIENT_ENTRY)
        self._sweep(host)

    # Time.

    def wait(self, seconds):
        for host in self.hosts:
            host.heard_at = self.now + seconds if host.connected else host.heard_at
        self.now, self.index = self.now + seconds, self.index + 1
        for host in self.hosts:
            self._sync(host)
            self._sweep(host)
            if host.gossip_lost_at is None:  # Anti-entropy.
                ghosts = host.catalog if host.leak == "catalog" else host.catalog & host.revoked
                host.catalog = (host.agent - host.revoked) | ghosts
        for node, (host, _) in self.nodes.items():
            if node != host.node or self.now - host.heard_at >= HEARTBEAT:
                self.nodes[node] = (host, "down")
        for task, record in self.records.items():
            if record.status == "running" and self.status(record.node) != "ready":
                waits = task.waits and record.desired == "run"
                self._update(task, **{"status": "unknown"} if waits else {"status": "lost", "desired": "stop"})

    def _sync(self, host):
        if not host.connected:
            return
        self.nodes[host.node], host.heard_at = (host, "ready"), self.now
        for task in self.on(host):
            record = self.records.get(task)
            if record and record.node != host.node:
                continue
            if record and record.status == "unknown":
                self._update(task, status="running")
            if not host.ignores_servers:
                self._obey(task, record)
            if record and host.reports and task.client_has and task.ended and not record.finished:
                self._end(task)
                self._update(task, status="failed" if record.desired == "run" else "complete")

    def _obey(self, task, record):
        if record is None:
            if task.client_has:
                self._end(task)
                task.client_has = task.mounted = False
        elif record.desired == "run" and not record.finished:
            task.client_has = True
            if record.service != task.service:
                self._deregister(task.host, (task, task.service))
                task.service = record.service
            if not task.runs and not task.ended:
                self._launch(task)
        elif task.client_has or not task.runs:
            task.client_has = True
            if task.runs and task.lingers:
                self._deregister(task.host, (task, task.service))
            else:
                self._end(task)

    def _sweep(self, host):
        """The client puts back what its agent lacks, and takes off what it does not know."""
        if not host.client_up:
            return
        for task in self.on(host):
            told_to_stop = task in self.records and self.records[task].desired != "run"
            if task.client_has and task.runs and not (told_to_stop and host.connected):
                self._register(host, (task, task.service))
            elif not task.client_has and self.now - host.client_since >= SWEEP_DELAY:
                self._deregister(host, (task, task.service))

    def _launch(self, task):
        self._processes += 1
        task.process, task.listens, task.mounted = f"{self._processes}:{self._processes}", True, True
        task.executor = task.driver not in {"docker", "kata"}
        self._register(task.host, (task, task.service))

    def _end(self, task):
        task.process, task.executor, task.ended = None, False, True
        self._deregister(task.host, (task, task.service))

    def _update(self, task, **changes):
        if task in self.records:
            self.records[task] = replace(self.records[task], **changes)

    def _register(self, host, entry):
        if not host.token_works:
            return
        if entry not in host.agent:
            host.revoked.discard(entry)
        host.agent.add(entry)
        if host.gossip_lost_at is None and entry not in host.revoked:
            host.catalog.add(entry)

    def _deregister(self, host, entry):
        if not host.token_works:
            return
        if host.leak != "agent" or entry in host.revoked:
            host.agent.discard(entry)
        if host.leak == "nowhere" and host.gossip_lost_at is None and entry not in host.revoked:
            host.catalog.discard(entry)
