"""Which stale entries a witness can tell of, once every read works. Each is a predicate on the truth."""


def finished(watch, task, service):
    return task in watch.fleet.records and watch.fleet.records[task].finished


def ghost(watch, task, service):
    fleet = watch.fleet
    undeclared = fleet.live(task) and fleet.records[task].service != service
    return _withdrawn(watch, task, service) and (undeclared or _given_up(watch, task))


def rebooted(watch, task, service):
    home = watch.home
    if _hidden(watch, task) and not _port_refuses(watch, task):
        return False
    return home and not home.client_ran and any(seen is task and boot < home.boot for seen, boot in watch.recorded)


def forgotten(watch, task, service):
    if task.runs or not watch.disowned(task) or not task.host.connected:
        return False
    if watch.home and _hidden(watch, task):
        return _port_refuses(watch, task)
    return not _port_in_dispute(watch, task)


def quiet(watch, task, service):
    fleet = watch.fleet
    stopping = fleet.live(task) and fleet.records[task].desired != "run" and _withdrawn(watch, task, service)
    if task.runs or not watch.home or not (stopping or _given_up(watch, task)):
        return False
    cannot_hide = task in fleet.records and task.driver in {"docker", "exec"}
    by_table = not task.host.hidden and (cannot_hide or task in watch.processes) and not _port_in_dispute(watch, task)
    return by_table or (task in watch.sockets and _port_refuses(watch, task))


def dead_host(watch, task, service):
    return not watch.home and not task.host.on and _given_up(watch, task)


def _given_up(watch, task):
    """With no node of ours on its host, an allocation that is not found may be another cluster's."""
    fleet = watch.fleet
    return fleet.given_up(task) and (task in fleet.records or any(h is task.host for h, _ in fleet.nodes.values()))


def _hidden(watch, task):
    return task.host.hidden or (task.driver == "kata" and task in watch.fleet.records)


def _withdrawn(watch, task, service):
    return watch.home and (task, service) not in task.host.agent


def _port_is_open(watch, task):
    return any(other.address == task.address and (other.has_socket or other.accepts) for other in watch.fleet.tasks)


def _port_refuses(watch, task):
    return task.shape not in {"none", "bridge"} and not _port_is_open(watch, task)


def _port_in_dispute(watch, task):
    """Another task has it open, and Nomad does not vouch for that one."""
    return _port_is_open(watch, task) and (watch.fleet.live(task) or not watch.fleet.port_given_away(task))


DUTIES = (finished, ghost, rebooted, forgotten, quiet, dead_host)
