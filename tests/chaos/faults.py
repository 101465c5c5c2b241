"""The faults. Each is a context manager: it begins on entry, and ends on exit.

Those of one wave begin in the order of this file and end in reverse, so that a fault which needs a working API to begin
or to end has one.
"""

import contextlib
import itertools
import math
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from reconciler.sandbox import processes
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.consul import NOMAD_POLICY
from tests.chaos.servers import revoke, with_retries
from tests.chaos.workload import HOSTS, JOBS
from tests.support import proxy

DAEMONS = (*HOSTS, "cluster1", "cluster2")
# The daemons host3 and cluster2 are never killed, so that a leak has the whole run to show in them.
MORTAL_HOSTS = ("host1", "host2")
MORTAL_DAEMONS = (*MORTAL_HOSTS, "cluster1")
# "server" is the first one, whether or not it leads.
AGENTS = tuple(f"{kind}/{place}" for kind in ("consul", "nomad") for place in (*HOSTS, "server", "leader"))
SCOPES = {"node": HOSTS, "cluster": DAEMONS[len(HOSTS) :], "both": DAEMONS}
FAULTS = {}


@dataclass(frozen=True)
class Fault:
    inject: Callable
    targets: tuple[str, ...]
    # The shortest time for which it is worth holding.
    seconds: float


def fault(*targets, seconds=3):
    def register(function):
        FAULTS[function.__name__] = Fault(contextlib.contextmanager(function), targets, seconds)
        return function

    return register


def _restore(world, cluster, rng):
    """To a snapshot from before a deployment."""
    snapshot = with_retries(cluster.snapshot)
    name = rng.choice(JOBS)
    with_retries(lambda: world.workload.deploy(name, rng))
    time.sleep(rng.choice([3, 6]))
    with_retries(lambda: cluster.restore(snapshot))


@fault("nomad")
def snapshot_restore(world, _, rng):
    _restore(world, world.sandbox.nomad, rng)
    yield


@fault("consul")
def consul_restore(world, _, rng):
    _restore(world, world.sandbox.consul, rng)
    yield


@fault(*JOBS, seconds=4)
def job_purge(world, name, rng):
    """From Nomad 1.8 the job's running allocations are deleted at once, and never finish."""
    with_retries(lambda: world.workload.submit(name))
    with_retries(lambda: world.sandbox.nomad.stop_job(world.workload.job(name), purge=True))
    yield


@fault(*HOSTS, seconds=4)
def node_purge(world, name, rng):
    def purge():
        nomad, node_id = world.sandbox.nomad, world.hosts[name].nomad.node_id
        if any(node["ID"] == node_id for node in nomad.api.get("/v1/nodes")):
            nomad.purge_node(node_id)

    with_retries(purge)
    yield
    world.repairs.restart_clients_without_a_node()


@fault(*DAEMONS)
def token_rotation(world, name, rng):
    daemon = world.daemons[name]
    for agent, old in list(daemon.tokens.items()):
        with_retries(lambda agent=agent: daemon.issue_token(agent))
        revoke(getattr(world.sandbox, agent), old)
    yield


@fault(*DAEMONS)
def token_revocation(world, name, rng):
    daemon, agent = world.daemons[name], rng.choice(["consul", "nomad"])
    revoke(getattr(world.sandbox, agent), daemon.tokens[agent])
    yield
    with_retries(lambda: daemon.issue_token(agent))


@fault(*HOSTS)
def nomad_token_revocation(world, name, rng):
    """Nomad loses its Consul token: what it registered can then leave the agent, but never the catalog."""
    client, consul = world.hosts[name].nomad, world.sandbox.consul
    revoke(consul, client.consul_token)
    yield
    client.use_consul_token(with_retries(lambda: consul.create_token(NOMAD_POLICY)))
    client.restart(wait=False)


@fault("nomad")
def garbage_collection(world, _, rng):
    over = threading.Event()

    def collect():
        while not over.wait(1):
            with contextlib.suppress(ApiError):
                world.workload.api.put("/v1/system/gc")

    threading.Thread(target=collect, daemon=True).start()
    yield
    over.set()


@fault(*AGENTS)
def connection_limit(world, name, rng):
    agent = world.agent(name)
    with contextlib.ExitStack() as stack:
        # Consul allows 200 from one address, and Nomad 100.
        for _ in range(210):
            with contextlib.suppress(OSError):
                stack.enter_context(socket.create_connection((agent.address, agent.port), timeout=1))
        yield


@contextlib.contextmanager
def _answers(world, name, rng, rule):
    link = world.daemons[name].proxies[rng.choice(["consul", "nomad"])]
    share = rng.choice([0.3, 1])
    link.on("", lambda request, forward: rule(request, forward) if rng.random() < share else forward())
    yield
    link.clear()


@fault(*DAEMONS, seconds=5)
def slow_answers(world, name, rng):
    with _answers(world, name, rng, proxy.delay(rng.choice([0.5, 3, 15]))):
        yield


@fault(*DAEMONS)
def cut_answers(world, name, rng):
    with _answers(world, name, rng, rng.choice([proxy.cut, proxy.hang_up])):
        yield


@fault(*DAEMONS)
def garbled_answers(world, name, rng):
    wrong_server = [proxy.respond(404, "404 page not found"), proxy.respond(200, "<html>"), proxy.respond(200, "")]
    with _answers(world, name, rng, rng.choice([proxy.garble, proxy.garble, *wrong_server])):
        yield


@contextlib.contextmanager
def _streams(world, scope, rng):
    """The event streams of every daemon of a scope. One time in three, they stay broken until the judge has ruled."""
    links = [world.daemons[name].proxies["nomad"].streams for name in SCOPES[scope]]
    with contextlib.ExitStack() as wave:
        lasting = world.until_settled if rng.random() < 1 / 3 else wave
        for streams in links:
            lasting.callback(streams.clear)
        yield links


@fault(*SCOPES)
def streams_cut(world, scope, rng):
    """Sometimes in the middle of a line. New streams may be refused too."""
    with _streams(world, scope, rng) as links:
        for streams in links:
            if refusal := rng.choice([None, (200, ""), (403, "Permission denied"), (500, "No cluster leader")]):
                streams.refuse(*refusal)
            streams.cut(rng.choice([b"", b'{"Index":1,"Events":[{"Topic":"Alloc']))
        yield


@fault(*SCOPES, seconds=5)
def streams_delayed(world, scope, rng):
    with _streams(world, scope, rng) as links:
        for streams in links:
            streams.delay(rng.choice([0.5, 3, 15]))
        yield


@fault(*SCOPES, seconds=5)
def streams_stalled(world, scope, rng):
    """A stalled stream never recovers: the daemon has to open another."""
    with _streams(world, scope, rng) as links:
        for streams in links:
            streams.stall(new=rng.random() < 0.5)
        yield


@fault(*SCOPES, seconds=5)
def events_dropped(world, scope, rng):
    with _streams(world, scope, rng) as links:
        share = rng.choice([0.3, 1])
        for streams in links:
            streams.drop(lambda event: rng.random() < share)
        yield


@fault(*DAEMONS, seconds=5)
def state_full(world, name, rng):
    """Every write to a file fails."""
    world.daemons[name].limit_file_size("0")
    yield
    world.daemons[name].limit_file_size("unlimited")


@fault(*DAEMONS)
def state_corrupt(world, name, rng):
    daemon = world.daemons[name]
    restart, offset = name in MORTAL_DAEMONS and rng.random() < 0.5, rng.choice([0, 4096])
    if restart:
        daemon.kill()
    for path in daemon.cli.state_dir.glob("*"):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            file.seek(offset)
            file.write(rng.randbytes(16384))
    daemon.start()
    yield


@fault(*MORTAL_DAEMONS, seconds=6)
def killed_in_mid_pass(world, name, rng):
    """SIGKILL between a request and its answer: at the first removal, or else at one of the next reads."""
    daemon, requests, last = world.daemons[name], itertools.count(), rng.randint(1, 12)

    def rule(request, forward):
        response = forward()
        if "index=" not in request.target and (request.method == "PUT" or next(requests) >= last):
            daemon.kill()
        return response

    daemon.proxies["consul"].on("/v1/(agent|catalog|txn|health)", rule)
    yield
    daemon.proxies["consul"].clear()
    daemon.kill()
    daemon.start()


@fault(*DAEMONS, seconds=8)
def daemon_paused(world, name, rng):
    world.daemons[name].send(signal.SIGSTOP)
    yield
    world.daemons[name].send(signal.SIGCONT)


@fault(*HOSTS, seconds=10)
def client_cut_off(world, name, rng):
    world.sandbox.nomad.cut_off(world.hosts[name].nomad)
    yield
    world.sandbox.nomad.reconnect(world.hosts[name].nomad)


@fault(*AGENTS, seconds=6)
def agent_paused(world, name, rng):
    agent = world.agent(name)
    agent.pause()
    yield
    agent.resume()


@fault(*HOSTS, seconds=4)
def consul_restart(world, name, rng):
    agent = world.hosts[name].consul
    agent.stop(timeout=3) if rng.random() < 0.5 else agent.kill()
    yield
    agent.start(wait=False)


@fault(*HOSTS, seconds=4)
def nomad_restart(world, name, rng):
    agent = world.hosts[name].nomad
    agent.stop(timeout=3) if rng.random() < 0.5 else agent.kill()
    yield
    agent.restart(new_port=rng.random() < 0.3, wait=False)


@fault(*HOSTS)
def client_crash(world, name, rng):
    """Some or all of its tasks then die. Back soon, the client starts them again; back late, it finds them lost."""
    host = world.hosts[name]
    delay, share, with_executors = rng.choice([0, 0, 0.5, 2, 8]), rng.choice([0.5, 1]), rng.random() < 0.3
    host.nomad.kill()
    time.sleep(delay)
    tasks = host.tasks()
    for key in rng.sample(sorted(tasks), math.ceil(share * len(tasks))):
        processes.send(tasks[key] | (host.executors(key) if with_executors else set()), signal.SIGKILL)
        time.sleep(rng.uniform(0, 0.2))
    yield
    host.nomad.start(wait=False)


def _power_cut(world, name, rng):
    host, daemon = world.hosts[name], world.daemons[name]
    host.power_cut()
    daemon.kill()
    yield
    host.boot()
    host.consul.start(wait=False)
    daemon.start()
    time.sleep(rng.choice([0, 5]))
    host.nomad.start(wait=False)


@fault(*MORTAL_HOSTS)
def power_cut(world, name, rng):
    yield from _power_cut(world, name, rng)


@fault(*MORTAL_HOSTS, seconds=14)
def long_power_cut(world, name, rng):
    """Long enough for the cluster leader to find the host dead."""
    yield from _power_cut(world, name, rng)


@fault("consul/leader", "nomad/leader", seconds=5)
def leader_lost(world, name, rng):
    leader = world.agent(name)
    leader.kill()
    yield
    leader.start(wait=False)
