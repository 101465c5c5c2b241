"""Looks for a Nomad client just before a delete that rests on there being none. The agent has no compare-and-set."""

import asyncio
import math
import time

from reconciler.host.ports import dial
from reconciler.host.process_table import nomad_commands
from reconciler.model.address import parse_address
from reconciler.model.finding import Reason
from reconciler.model.observation import Dial, Observation
from reconciler.model.read import Fault, Found, Unknown

RESTS_ON_NO_CLIENT = {Reason.HOST_REBOOTED, Reason.TASK_DEAD}
_STARTED = Unknown(Fault.LOCAL, "the Nomad client has started meanwhile", "the next pass checks it again")
_LOOK_LASTS = 0.02  # A client registers the same IDs again 0.15 s after its process starts, at the soonest.


class ClientGuard:
    def __init__(self, observation: Observation) -> None:
        self._memory, self._table = observation.memory, observation.host.processes
        self._looked_at = -math.inf
        self.one_at_a_time = asyncio.Lock()

    async def objection(self) -> Unknown | None:
        if not isinstance(table := self._table, Found):  # The `startup` hook, where processes are hidden.
            address = parse_address(self._memory.client_address)
            return None if address and (await dial([address]))[address] is Dial.REFUSED else _STARTED
        if time.monotonic() - self._looked_at < _LOOK_LASTS:
            return None
        if isinstance(running := nomad_commands(table.value.settled), Unknown):
            return running
        new = running.value - {agent.command for agent in table.value.agents.values()}
        of_client = self._memory.client_commands
        if new & of_client if of_client else new:
            return _STARTED
        self._looked_at = time.monotonic()
        return None
