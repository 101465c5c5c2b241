"""What a daemon has had the chance to see, worked out from the truth. It never reads the daemon's memory."""


class Visibility:
    def __init__(self, fleet, home, faults, grace):
        self.fleet, self.home, self.faults, self.grace = fleet, home, faults, grace
        self._since, self.ever_had_socket = {}, set()
        self.forget()

    def forget(self):
        self.processes = {}  # By task, the last one seen.
        self.sockets = set()  # Tasks seen with one, in this boot.
        self.recorded = set()  # Tasks that had entries beside a ready client, each with that boot.
        self._boot = None

    def before_pass(self):
        fleet, home = self.fleet, self.home
        if home and home.boot != self._boot:
            self.processes, self.sockets, self._boot = {}, set(), home.boot
        holding = {("silent", task) for task in fleet.tasks if not self.shows(task)}
        holding |= {("disowned", task) for task in fleet.tasks if self.disowned(task)}
        self._since = {key: self._since.get(key, fleet.now) for key in holding}

    def after_pass(self, listed):
        """`listed` are the tasks that had entries, or None if those could not all be read."""
        fleet, home = self.fleet, self.home
        if not home or listed is None:
            return
        # Of a task with no entry, only a process that still runs need be remembered.
        self.processes = {task: seen for task, seen in self.processes.items() if task in listed or seen == task.process}
        self.sockets &= listed
        self.recorded = {(task, boot) for task, boot in self.recorded if task in listed}
        if "ports" in self.faults:
            return
        if not (home.hidden or "scan" in self.faults):
            self.processes |= {task: task.process for task in listed if task.named_in_table}
        open_ports = {task.address for task in fleet.on(home) if task.has_socket}
        self.ever_had_socket |= {task for task in listed if task.address in open_ports}
        self.sockets |= {task for task in listed if task.has_socket and not fleet.port_given_away(task)}
        if home.client_up and fleet.status(home.node) == "ready" and not self.faults:
            self.recorded |= {(task, home.boot) for task in listed}

    def lasted(self, condition, task):
        """At every pass for the grace period."""
        return self.fleet.now - self._since.get((condition, task), float("inf")) >= self.grace

    def disowned(self, task):
        return self.fleet.given_up(task) and task.host.client_up and not task.client_has

    def port_shows(self, task):
        if self.home:
            return task.has_socket or (task.accepts and "dials" not in self.faults)
        own = task.shape != "bridge" and not self.fleet.port_given_away(task)
        return task.accepts and own and "dials" not in self.faults and not task.host.cut_off

    def shows(self, task):
        return self.port_shows(task) or bool(self.home and task.named_in_table and not task.host.hidden)
