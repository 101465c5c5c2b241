"""The stale entries that must be removed once every read works. Each is a predicate on the truth."""

from tests.plan.machine.fleet import CLIENT_ENTRY


def finished(visibility, task, service):
    return task in visibility.fleet.records and visibility.fleet.records[task].finished


def ghost(visibility, task, service):
    fleet = visibility.fleet
    undeclared = fleet.live(task) and fleet.records[task].service != service
    quiet = not (visibility.shows(task) or _port_in_dispute(visibility, task))
    quiet &= task.shape != "bridge" or _surely_dead(visibility, task)  # Its address does not refuse.
    return _withdrawn(visibility, task, service) and (undeclared or (_given_up(visibility, task) and quiet))


def without_a_client(visibility, task, service):
    return _surely_dead(visibility, task) and not task.host.client_up


def forgotten(visibility, task, service):
    if visibility.home or task.runs or not visibility.disowned(task) or not task.host.connected:
        return False
    record = visibility.fleet.records.get(task)
    if record and record.node == task.host.node:  # A ready client is left to report the end of what is placed on it.
        return False
    # Cluster scope needs the agent's word, which it gives by writing the Nomad client's entry.
    says_so = (task, service) not in task.host.agent and CLIENT_ENTRY in task.host.agent - task.host.revoked
    return says_so and not _port_in_dispute(visibility, task)


def quiet(visibility, task, service):
    fleet = visibility.fleet
    stopping = fleet.live(task) and fleet.records[task].desired != "run" and _withdrawn(visibility, task, service)
    may_start = task not in fleet.records and task.client_has
    return _surely_dead(visibility, task) and not may_start and (stopping or _given_up(visibility, task))


def dead_host(visibility, task, service):
    given_up = _given_up(visibility, task) or visibility.fleet.abandoned(task)
    return not visibility.home and not task.host.on and given_up


def _given_up(visibility, task):
    """With no node of ours on its host, an allocation that is not found may be another cluster's."""
    fleet = visibility.fleet
    return fleet.given_up(task) and (task in fleet.records or any(h is task.host for h, _ in fleet.nodes.values()))


def _surely_dead(visibility, task):
    """The process table would show it to a daemon that remembers nothing, and its port is closed."""
    fleet, host = visibility.fleet, task.host
    if not visibility.home or task.runs or host.hidden or host.client_elsewhere or _port_in_dispute(visibility, task):
        return False
    drivers = {task.driver} if task in fleet.records else {"raw_exec", "docker"}
    orphans = host.strays or any(other.orphaned for other in fleet.on(host))
    may_hide = ("raw_exec" in drivers and orphans and not host.cgroups) or (
        drivers - {"raw_exec", "exec"} and host.offers_kata
    )
    return not may_hide and any(of is host for of, _ in fleet.nodes.values())


def _withdrawn(visibility, task, service):
    return visibility.home and (task, service) not in task.host.agent


def _port_is_open(visibility, task):
    return any(
        other.address == task.address and (other.has_socket or other.accepts) for other in visibility.fleet.tasks
    )


def _port_in_dispute(visibility, task):
    """Another task has it open, and Nomad does not vouch for that one."""
    return _port_is_open(visibility, task) and (
        visibility.fleet.live(task) or not visibility.fleet.port_given_away(task)
    )


MUST_REMOVE = (finished, ghost, without_a_client, forgotten, quiet, dead_host)
