"""The stale entries that must be removed once every read works. Each is a predicate on the truth."""


def finished(visibility, task, service):
    return task in visibility.fleet.records and visibility.fleet.records[task].finished


def ghost(visibility, task, service):
    fleet = visibility.fleet
    undeclared = fleet.live(task) and fleet.records[task].service != service
    return _withdrawn(visibility, task, service) and (undeclared or _given_up(visibility, task))


def rebooted(visibility, task, service):
    home = visibility.home
    if _hidden(visibility, task) and not _port_refuses(visibility, task):
        return False
    return home and not home.client_ran and any(seen is task and boot < home.boot for seen, boot in visibility.recorded)


def forgotten(visibility, task, service):
    if task.runs or not visibility.disowned(task) or not task.host.connected:
        return False
    if visibility.home and _hidden(visibility, task):
        return _port_refuses(visibility, task)
    return not _port_in_dispute(visibility, task)


def quiet(visibility, task, service):
    fleet = visibility.fleet
    stopping = fleet.live(task) and fleet.records[task].desired != "run" and _withdrawn(visibility, task, service)
    if task.runs or not visibility.home or not (stopping or _given_up(visibility, task)):
        return False
    cannot_hide = task in fleet.records and task.driver in {"docker", "exec"}
    by_table = (
        not task.host.hidden
        and (cannot_hide or task in visibility.processes)
        and not _port_in_dispute(visibility, task)
    )
    return by_table or (task in visibility.sockets and _port_refuses(visibility, task))


def dead_host(visibility, task, service):
    given_up = _given_up(visibility, task) or visibility.fleet.abandoned(task)
    return not visibility.home and not task.host.on and given_up


def _given_up(visibility, task):
    """With no node of ours on its host, an allocation that is not found may be another cluster's."""
    fleet = visibility.fleet
    return fleet.given_up(task) and (task in fleet.records or any(h is task.host for h, _ in fleet.nodes.values()))


def _hidden(visibility, task):
    return task.host.hidden or (task.driver == "kata" and task in visibility.fleet.records)


def _withdrawn(visibility, task, service):
    return visibility.home and (task, service) not in task.host.agent


def _port_is_open(visibility, task):
    return any(
        other.address == task.address and (other.has_socket or other.accepts) for other in visibility.fleet.tasks
    )


def _port_refuses(visibility, task):
    return task.shape not in {"none", "bridge"} and not _port_is_open(visibility, task)


def _port_in_dispute(visibility, task):
    """Another task has it open, and Nomad does not vouch for that one."""
    return _port_is_open(visibility, task) and (
        visibility.fleet.live(task) or not visibility.fleet.port_given_away(task)
    )


MUST_REMOVE = (finished, ghost, rebooted, forgotten, quiet, dead_host)
