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


LIMITS = (unknown_in_cluster_scope, behind_a_partition)
