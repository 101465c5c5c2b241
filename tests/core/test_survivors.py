"""An allocation that Nomad has forgotten, and that was seen to serve all the same."""

from dataclasses import replace

from reconciler.core.policy import Policy
from tests.core.world import CLIENT, NOT_FOUND, NOW, World, allocation, allocation_id, port

SERVING = World(read=NOT_FOUND, ports={CLIENT.port, port()})


def test_it_is_held_while_its_task_restarts_and_goes_once_quiet_for_the_grace_period():
    quiet = World(read=NOT_FOUND, memory=SERVING.plan().memory)
    assert quiet.verdict() == "hold unconfirmed"

    later = replace(quiet, memory=quiet.plan().memory)
    assert later.verdict(NOW + Policy().grace) == "remove allocation_quiet"


def test_its_port_counts_even_if_nomad_gives_it_to_another_allocation():
    reused = replace(SERVING, other_reads={allocation_id(2): allocation(number=2, on_port=port())})

    assert replace(reused, memory=SERVING.plan().memory).verdict() == "hold still_serving"
    assert reused.verdict() == "remove allocation_forgotten"


def test_a_reboot_forgets_it():
    assert SERVING.plan().memory.survivors
    assert not SERVING.plan().memory.in_boot("next").survivors
