"""A host with Docker, one allocation of each shape on it, and the daemon there with no privilege."""

from tests.scenarios.faults import disarm_nomad, wait_status
from tests.scenarios.watching import LIVE, PATIENCE, Watcher, removals
from tests.support.sandbox.jobs import SECOND, SHAPES, shaped_job
from tests.support.wait import eventually

# Starting six allocations at once keeps a client busy for longer than raw tasks do.
HEARTBEAT = "15s"
SLOW_STOPS = {"client": {"max_kill_timeout": "5m", "gc_parallel_destroys": 10}}


def staying_dead(job):
    """A task that the test kills is not started again."""
    for group in job["TaskGroups"]:
        group["RestartPolicy"] = {"Attempts": 0, "Mode": "fail"}
        group["ReschedulePolicy"] = {"Attempts": 0, "Unlimited": False}
    return job


def slow_to_stop(job):
    """Its tasks ignore the signal to stop, as while they drain connections. The client needs `SLOW_STOPS`."""
    for group in job["TaskGroups"]:
        for task in group["Tasks"]:
            task |= {"KillSignal": "SIGCONT", "KillTimeout": 300 * SECOND}
    return staying_dead(job)


class DockerHost:
    def __init__(self, box, cli, shapes=SHAPES, *, change=staying_dead, **fields):
        self.box, self.host, self.cli, self.shapes = box, box.host, cli, shapes
        self.jobs = {shape: change(shaped_job(shape, **fields)) for shape in shapes}
        for job in self.jobs.values():
            box.nomad.submit(job)
        self.allocations = {shape: box.run_job(job)[0] for shape, job in self.jobs.items()}
        self.entries = {shape: box.entries(allocation) for shape, allocation in self.allocations.items()}
        self.watch()
        self.watcher.wait_for(self.entries_of(shapes), LIVE)

    def watch(self, **options):
        self.watcher = Watcher(self.cli, **options)

    def entries_of(self, shapes):
        return set().union(*(self.entries[shape] for shape in shapes))

    def wait_status(self, *statuses):
        wait_status(self.box, self.allocations.values(), *statuses)

    def while_running(self, shapes=None):
        """The verdicts on these shapes' entries, once their running tasks have outlasted the grace period."""
        shapes = shapes or self.shapes
        self.watcher.outlast_grace()
        self.watcher.daemon.wait_healthy()
        assert {self.allocations[shape]["ID"] for shape in shapes} <= self.host.tasks().keys(), "the tasks must run"
        removed, present = removals(self.cli), self.box.consul.catalog(self.host.name).keys()
        wrongly = {shape: removed[entry] for shape in shapes for entry in self.entries[shape] if entry in removed}
        assert not wrongly, f"it removed running tasks' entries: {wrongly}"
        assert self.entries_of(shapes) <= present & self.host.consul.services().keys()
        return {shape: self.watcher.verdicts(self.entries[shape]) for shape in shapes}

    def once_dead(self, shapes=None):
        """The reasons for which the daemon removes these shapes' entries."""
        shapes = shapes or self.shapes
        reasons = self.watcher.wait_removed(self.box, self.host.name, self.entries_of(shapes))
        assert not self.entries_of(shapes) & self.host.consul.services().keys()
        return {shape: set().union(*(reasons[entry] for entry in self.entries[shape])) for shape in shapes}

    def kill(self, shapes=None):
        for shape in shapes or self.shapes:
            self.host.kill_tasks(self.allocations[shape]["ID"])

    def kill_in_two_halves(self):
        """As `once_dead`. The entries of the second half must outlast the removal of the first."""
        first, second = self.shapes[::2], self.shapes[1::2]
        before = {shape: self.watcher.verdicts(self.entries[shape]) for shape in second}
        self.kill(first)
        reasons = self.once_dead(first)
        assert self.while_running(second) == before
        self.kill(second)
        return reasons | self.once_dead(second)

    def return_wiped(self):
        """The client is back as a new node, and the old one's allocations are lost."""
        disarm_nomad(self.box, self.host)
        self.host.nomad.forget()
        self.host.nomad.start()
        self.wait_status("lost")

    def reboot_without_nomad(self):
        """A power cut that outlasts the allocations. Consul and the daemon are then back, and Nomad is not yet."""
        self.host.power_cut()
        self.wait_status("lost")
        self.host.consul.start()
        # A daemon that knows only its client's address may be unhealthy until that client is back.
        self.watch(wait=False)
        eventually(self.watcher.daemon.health, "the daemon to listen")

    def replacements(self):
        """Waits for each job's new allocation; returns their entries by shape."""

        def registered(shape):
            running = self.box.nomad.allocations(self.jobs[shape], "running")
            entries = self.box.entries(*(a for a in running if a["ID"] != self.allocations[shape]["ID"]))
            return len(entries) == len(self.entries[shape]) and entries

        return {
            shape: eventually(lambda shape=shape: registered(shape), f"a new {shape}", timeout=PATIENCE, interval=0.5)
            for shape in self.shapes
        }
