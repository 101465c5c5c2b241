"""The stated limits: the only ways in which a running task's entry may go. Each is a predicate on the truth."""


def unknown_in_cluster_scope(visibility, task, service):
    """Neither the servers nor its host's client have it, and no TCP port of the host that is its own answers."""
    ready = any(known == (task.host, "ready") for known in visibility.fleet.nodes.values())
    return not visibility.home and ready and visibility.lasted("disowned", task) and visibility.lasted("silent", task)


def behind_a_partition(visibility, task, service):
    fleet = visibility.fleet
    return (fleet.given_up(task) or fleet.abandoned(task)) and host_looks_dead(visibility, task.host)


def host_looks_dead(visibility, host):
    """Nomad has given the host up, and gossip has had it dead for the grace period."""
    fleet, lost_at = visibility.fleet, host.gossip_lost_at
    given_up = not host.foreign and (host, "ready") not in fleet.nodes.values()
    return not visibility.home and given_up and lost_at is not None and fleet.now - lost_at >= visibility.grace


def orphan(visibility, task):
    """Its executor was killed, no cgroup names it, and no port shows."""
    return bool(visibility.home) and task.driver == "raw_exec" and not task.executor and not visibility.port_shows(task)


def orphan_never_seen(visibility, task, service):
    crashed_since_a_reboot = task.host.boot > 1 and not task.host.client_up
    unseen = orphan(visibility, task) and visibility.processes.get(task) != task.process
    return unseen and (_in_doubt(visibility, task, service) or crashed_since_a_reboot)


def silent_where_processes_are_hidden(visibility, task, service):
    """Its ports here show nothing, and its client has disowned it or it has closed the socket it was seen with."""
    if not (visibility.home and task.host.hidden and task.shape != "none" and visibility.lasted("silent", task)):
        return False
    return visibility.lasted("disowned", task) or (
        task in visibility.ever_had_socket and _in_doubt(visibility, task, service)
    )


def only_in_the_catalog(visibility, task, service):
    """Its own agent no longer holds it, and its allocation is given up or no longer declares it."""
    fleet = visibility.fleet
    undeclared = fleet.live(task) and fleet.records[task].service != service
    return bool(visibility.home) and (task, service) not in task.host.agent and (fleet.given_up(task) or undeclared)


def _in_doubt(visibility, task, service):
    """The servers do not want it to run."""
    record = visibility.fleet.records.get(task)
    withdrawn = record is not None and record.desired != "run" and (task, service) not in task.host.agent
    return visibility.fleet.given_up(task) or withdrawn


LIMITS = (
    unknown_in_cluster_scope,
    behind_a_partition,
    orphan_never_seen,
    silent_where_processes_are_hidden,
    only_in_the_catalog,
)


# These three cover only some reasons. In each, no witness can see the task.


def client_ran_unseen(visibility, task, reason):
    """After a reboot the client started a task that nothing shows, and crashed, between two passes."""
    ran_and_crashed = task.host.client_ran and not task.host.client_up
    could_hide = task.driver == "kata" or (task.host.hidden and task.shape != "none")
    return reason == "host_rebooted" and ran_and_crashed and could_hide and not visibility.shows(task)


def runtime_hides(visibility, task, reason):
    """It has no process on the host and no port of its own that shows, and is disowned or has closed its socket."""
    hides = (
        visibility.home
        and task.driver == "kata"
        and not (visibility.port_shows(task) and not visibility.fleet.port_given_away(task))
    )
    if reason == "allocation_quiet":
        return hides and task in visibility.ever_had_socket and visibility.lasted("silent", task)
    return reason == "allocation_forgotten" and hides and visibility.disowned(task)


def orphans_port_given_away(visibility, task, reason):
    unnamed = task.driver == "raw_exec" and not task.executor
    return visibility.home and unnamed and visibility.fleet.port_given_away(task) and visibility.fleet.given_up(task)


BY_REASON = (client_ran_unseen, runtime_hides, orphans_port_given_away)
