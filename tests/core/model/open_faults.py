"""Removals that no stated limit covers and that the planner still makes.

The machine steps over these so that it can look for others. Each has a story in test_model.py that is expected to
fail, and goes from here when the planner is mended.
"""


def client_ran_unseen(watch, task, reason):
    ran_and_crashed = task.host.client_ran and not task.host.client_up
    could_hide = task.driver == "kata" or (task.host.hidden and task.shape != "none")
    return reason == "host_rebooted" and ran_and_crashed and could_hide and not watch.shows(task)


def runtime_hides(watch, task, reason):
    hides = watch.home and task.driver == "kata" and not (watch.port_shows(task) and _port_is_its_own(watch, task))
    if reason == "allocation_quiet":
        return hides and task in watch.ever_had_socket and watch.lasted("silent", task)
    return reason == "allocation_forgotten" and hides and watch.disowned(task)


def orphans_port_given_away(watch, task, reason):
    unnamed = task.driver == "raw_exec" and not task.executor
    return watch.home and unnamed and not _port_is_its_own(watch, task) and watch.fleet.given_up(task)


def _port_is_its_own(watch, task):
    return not watch.fleet.port_given_away(task)


OPEN_FAULTS = (
    client_ran_unseen,
    runtime_hides,
    orphans_port_given_away,
)
