"""Kills tasks on a host whose Nomad client is down, and times their entries. For `deaths` and `crowded`."""

import math
import random
import signal
import time
from collections import deque

from reconciler.sandbox import processes
from tests.chaos.truth import allocation_of

POLL = 0.02
MEAN_GAP = 0.4
PATIENCE = 10


def at_random_moments(allocations):
    """When each is to die, in seconds from the start. As with accidents, some come close together."""
    moments, at = {}, 0
    for allocation in random.sample(sorted(allocations), len(allocations)):
        at += random.expovariate(1 / MEAN_GAP)
        moments[allocation] = at
    return moments


def kill_and_time(box, host, tasks, moments):
    """Kills each allocation's PIDs in `tasks` at its moment.

    Returns the seconds until each one's last entry had left the catalog, which are infinite after PATIENCE, and the
    entries that were missing while their task lived.
    """
    entries = {entry for entry in box.consul.catalog(host.name) if allocation_of(entry) in tasks}
    waiting, killed = deque(sorted(moments, key=moments.get)), {}
    seconds, taken_alive = {}, set()
    started = time.monotonic()
    while waiting or len(seconds) < len(killed):
        while waiting and time.monotonic() - started >= moments[waiting[0]]:
            allocation = waiting.popleft()
            killed[allocation] = time.monotonic()
            processes.send(tasks[allocation], signal.SIGKILL)
        catalog = box.consul.catalog(host.name)
        now, listed = time.monotonic(), set(map(allocation_of, catalog))
        taken_alive |= {entry for entry in entries - catalog.keys() if allocation_of(entry) not in killed}
        for allocation in killed.keys() - seconds.keys():
            if allocation not in listed:
                seconds[allocation] = now - killed[allocation]
            elif now - killed[allocation] > PATIENCE:
                seconds[allocation] = math.inf
        time.sleep(POLL)
    return seconds, taken_alive


def percentile(samples, percent):
    """By nearest rank, so it is always a time that was measured."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]
