"""What a daemon has had the chance to see, worked out from the truth. It never reads the daemon's memory."""

from tests.plan.machine.observe import client_answers


class Visibility:
    def __init__(self, fleet, home, faults, grace):
        self.fleet, self.home, self.faults, self.grace = fleet, home, faults, grace
        self._since = {}

    def before_pass(self):
        fleet = self.fleet
        holding = {("silent", task) for task in fleet.tasks if not self.shows(task)}
        holding |= {("disowned", task) for task in fleet.tasks if self.disowned(task)}
        holding |= {("unanswered", task) for task in fleet.tasks if not client_answers(task.host, self.faults)}
        self._since = {key: self._since.get(key, fleet.now) for key in holding}

    def is_live(self, task, service):
        """Its task runs, or its client is about to start it, and Nomad has not withdrawn the service.

        Nomad withdraws a service by taking it off the agent. One that it has given up still counts while it shows.
        """
        fleet, host = self.fleet, task.host
        starts = host.client_up and task.client_has and not task.ended and fleet.live(task)
        if (task, service) in host.agent:
            return task.runs or starts
        if fleet.live(task):
            return task.runs and fleet.records[task].service == service
        return self.shows(task)

    def lasted(self, condition, task):
        """At every pass for the grace period."""
        return self.fleet.now - self._since.get((condition, task), float("inf")) >= self.grace

    def disowned(self, task):
        return self.fleet.given_up(task) and task.host.client_up and not task.client_has

    def port_shows(self, task):
        """A port that Nomad has given to another allocation shows nothing of this one."""
        if self.fleet.port_given_away(task):
            return False
        accepts = task.accepts and "dials" not in self.faults
        if self.home:
            return not task.host.client_elsewhere and (task.has_socket or accepts)
        return accepts and task.shape != "bridge" and not task.host.cut_off

    def udp_shows(self, task):
        reached = not task.host.cut_off and "dials" not in self.faults
        return task.takes_datagrams and reached and not self.fleet.port_given_away(task)

    def shows(self, task):
        in_table = self.home and task.named_in_table and not (task.host.hidden or task.host.client_elsewhere)
        return self.port_shows(task) or bool(in_table)
