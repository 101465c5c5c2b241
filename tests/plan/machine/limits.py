"""The stated limits: the only ways in which a running task's entry may go. Each is a predicate on the truth."""


def behind_a_partition(visibility, task, service):
    """Neither Consul nor Nomad hears from its host, and neither its client nor its port has answered for a while."""
    given_up = visibility.fleet.given_up(task) or visibility.fleet.abandoned(task)
    silent = visibility.lasted("silent", task) and visibility.lasted("unanswered", task)
    return given_up and host_looks_dead(visibility, task.host) and silent and not visibility.udp_shows(task)


def host_looks_dead(visibility, host):
    """Nomad has given the host up, and gossip has had it dead for the grace period."""
    fleet, lost_at = visibility.fleet, host.gossip_lost_at
    given_up = not host.foreign and (host, "ready") not in fleet.nodes.values()
    return not visibility.home and given_up and lost_at is not None and fleet.now - lost_at >= visibility.grace


LIMITS = (behind_a_partition,)
