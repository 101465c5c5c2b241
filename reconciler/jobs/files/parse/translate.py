"""Translates a job file into tasks and entries, with the job model and interpolation that the sweep uses."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from reconciler.clients.consul_requests import service_request
from reconciler.jobs.files.host_node import ADDRESS, stable_id
from reconciler.jobs.files.parse.blocks import Block, job_block
from reconciler.jobs.files.parse.errors import Errors, JobFileError, MissingError, every, quoted, suggest
from reconciler.jobs.files.parse.json_text import parse_json
from reconciler.jobs.files.parse.scheduling import (
    other_networks,
    refuse_addresses_of,
    require_address,
    unlike_nomad,
    zero_count,
)
from reconciler.jobs.files.parse.services import check_interpolated, service_of
from reconciler.jobs.files.parse.size import size_error
from reconciler.jobs.files.parse.syntax import Item, ReadFile
from reconciler.jobs.files.parse.tasks import (
    destination_warnings,
    driver_config,
    require_command,
    restart_policy,
    tasks_with_scripts,
    template_of,
    user_of,
)
from reconciler.model.allocation import AllocatedResources, Allocation, NomadNode, Port, SharedResources
from reconciler.model.entry import DECLARED_PREFIX, addressable
from reconciler.model.jobs.declared_job import DeclaredCheck, DeclaredEntry, DeclaredJob
from reconciler.model.jobs.declared_task import DeclaredTask, DriverConfig, NomadConfig, Origin, SystemdConfig
from reconciler.model.jobs.desired import Registration, desired_services
from reconciler.model.jobs.environment import environment, interpolated, node_variables, variables
from reconciler.model.jobs.job import Job, Service, Task, TaskGroup

_NOMAD_REGISTERS_IT = "Nomad registers the services of its own tasks; move this one to its job"


def translate(
    text: str, file: Path, node: NomadNode, read_file: ReadFile = lambda _: None, *, in_use: bool = False
) -> DeclaredJob:
    """Raises BrokenFileError, with the file, line and fix of each error. `read_file` reads what the file refers to.

    `in_use` is for a last good version.
    """
    errors = Errors(file, in_use=in_use)
    with errors.all_or_nothing():
        if is_json := text.lstrip().startswith(("{", "[")) or file.suffix.lower() == ".json":
            body = parse_json(text)
        else:
            from reconciler.jobs.files.parse.hcl.reader import parse_hcl  # Loading its grammar takes up to two seconds.

            body = parse_hcl(text, file, read_file, errors)
        return _job(job_block(body, errors, json=is_json), file, node, errors)


def _job(block: Block, file: Path, node: NomadNode, errors: Errors) -> DeclaredJob:
    job_id = block.values.get("id") or block.label
    job = Job(**block.values | {"id": job_id, "name": block.values.get("name") or job_id})
    # Nomad gives a task outside any group a group of its own.
    lone = [Block("group", task.label, task.line, blocks={"task": [task]}) for task in block.all("task")]
    if too_large := size_error(block, [*block.all("group"), *lone]):
        errors.refuse_unless_in_use(too_large)
    if job_id != block.label and not block.values.get("name") and not block.broken & {"id", "name"}:
        what = f"this job has an id but no name, so it could be named {quoted(job_id)} or {quoted(block.label)}"
        with errors.collect():
            errors.refuse_unless_in_use(
                block.error("id", f"{what}, as in Nomad; add name = {quoted(job_id)} or the other")
            )
    groups = []
    for group in (*block.all("group"), *lone):
        with errors.collect():
            groups.append(_GroupTranslator(job, block, group, file, node, errors))
    if not block.all("group") and not lone:
        raise MissingError(block.line, 'this job has no group; add group "name" { ... } with a task')
    named = {group.label for group in block.all("group")}
    if clash := next((group for group in lone if group.label in named), None):
        what = f"a group is also named {quoted(clash.label)}"
        errors.add(JobFileError(clash.line, f"{what}; move this task into a group"))
    ignored = sorted((Origin(str(file), item.line), item.name) for each in block.walk() for item in each.no_effect)
    tasks = tuple(task for group in groups if not group.is_off for task in group.tasks.values())
    entries = tuple(entry for group in groups if not group.is_off for entry in group.entries())
    turned_off = tuple(entry for group in groups if group.is_off for entry in group.entries())
    warnings = tuple(destination_warnings(template for task in tasks for template in task.templates))
    warnings += tuple(f"{Origin(str(file), line)}: {what}" for line, what in unlike_nomad(block))
    origin = Origin(str(file), block.line)
    return DeclaredJob(job_id, origin, tasks, entries, tuple(ignored), warnings, turned_off, errors.overlooked)


class _GroupTranslator:
    """Translates one group, as if this host ran a single allocation of it.

    After an error it goes on with a stand-in for the broken part, only to find the other errors.
    """

    def __init__(self, job: Job, job_block: Block, block: Block, file: Path, node: NomadNode, errors: Errors) -> None:
        self._job, self._block, self._file, self._node, self._errors = job, block, file, node, errors
        if not block.all("task"):
            raise MissingError(block.line, 'this group has no task; add task "name" { ... } with a driver')
        if count := zero_count(job_block, block):
            block.no_effect.remove(count)
        self.is_off = count is not None
        self._other_networks = other_networks(block)
        with errors.collect():
            refuse_addresses_of(self._other_networks, job_block, block)
        self._ports = {port.label: port for port in self._static_ports()}
        self._models = {task.label: self._model(task) for task in block.all("task")}
        services = self._services(block, None)
        meta = block.values.get("meta", {})
        group = TaskGroup(name=block.label, meta=meta, services=services, tasks=tuple(self._models.values()))
        self._allocation = Allocation(
            id=stable_id(node.name, job.id, block.label),
            name=f"{job.id}.{block.label}[0]",
            namespace=job.namespace,
            job_id=job.id,
            task_group=block.label,
            desired_status="run",
            client_status="running",
            allocated_resources=AllocatedResources(shared=SharedResources(ports=tuple(self._ports.values()))),
            job=job.model_copy(update={"task_groups": (group,)}),
        )
        self._known = {name: variables(self._allocation, node, task) for name, task in self._models.items()}
        self._group_known = variables(self._allocation, node)
        before_meta = {name for name in self._group_known if not name.startswith("NOMAD_META_")} | {"NOMAD_TASK_NAME"}
        for each in (job_block, block, *block.all("task")):
            with errors.collect():
                each.check_variables(before_meta, "meta")
        self._with_scripts = set(tasks_with_scripts(block))
        self.tasks = {task.label: self._task(task) for task in block.all("task")}

    def _static_ports(self) -> Iterator[Port]:
        taken: dict[int, str] = {}
        for port in (port for network in self._block.all("network") for port in network.all("port")):
            number = port.values.get("static", 1)
            if "static" not in port.values and not port.broken:
                why = "nothing here picks ports; add static = 8080, with the port that the task listens on"
                self._errors.add(JobFileError(port.line, f"the port {quoted(port.label)} has no number, and {why}"))
            elif "static" in port.values and taken.setdefault(number, port.label) != port.label:
                self._errors.add(port.error("static", f"{number} is also the port {quoted(taken[number])}; keep one"))
            yield Port(
                label=port.label, value=number, to=port.values.get("to", 0), host_ip=self._node.attributes[ADDRESS]
            )

    def _name_parts(self, task: str | None) -> dict[str, str]:
        """What Nomad expands in a service's name when the job is submitted."""
        parts = {"JOB": self._job.name, "TASKGROUP": self._block.label, **({"TASK": task} if task else {})}
        return parts | {"BASE": "-".join(parts.values())}

    def _model(self, task: Block) -> Task:
        return Task(name=task.label, **task.values, services=self._services(task, task.label))

    def _services(self, owner: Block, task: str | None) -> tuple[Service, ...]:
        """Takes each service that has an error out of `owner`."""
        services, blocks = [], owner.blocks.pop("service", [])
        for block in blocks:
            with self._errors.collect(partial(self._lost, block)):
                services.append(service_of(block, self._name_parts(task)))
                owner.blocks.setdefault("service", []).append(block)
        return tuple(services)

    def _lost(self, service: Block) -> None:
        self._errors.declarations_lost |= bool(service.one("connect"))  # Its upstreams give variables.

    def _task(self, block: Block) -> DeclaredTask:
        model, known, collect = self._models[block.label], self._known[block.label], self._errors.collect
        in_nomad = block.values.get("driver") == "nomad"
        config: DriverConfig = NomadConfig("", "") if in_nomad else SystemdConfig("")
        if "config" not in block.broken and (not block.broken or block.one("config")):
            with collect():
                config = driver_config(block, known)
        task = DeclaredTask(self._job.id, self._block.label, block.label, config, model.env)
        if "driver" not in block.values:
            return task
        if not in_nomad:
            before_env = variables(self._allocation, self._node, model.model_copy(update={"env": {}}))
            with collect():
                block.check_variables(set(before_env), "env")
            env = environment(self._allocation, self._node, model)
            of_node = node_variables(self._node, self._job.region)
            with collect():
                task = replace(task, env=env, node_variables=of_node, restart=restart_policy(self._block, block))
        elif service := block.one("service"):
            self._errors.add(JobFileError(service.line, _NOMAD_REGISTERS_IT))
        templates = []
        for template in block.all("template"):
            with collect():
                templates.append(template_of(template, config, None if in_nomad else known, self._file))
        return replace(task, templates=tuple(templates), user=self._user(block, config))

    def _user(self, task: Block, config: DriverConfig) -> str:
        """Only scripts use it. Where it has an error, a last good version runs them as it did."""
        if "user" not in task.nodes:
            return ""
        if task.label not in self._with_scripts:
            task.no_effect.append(Item("user", task.nodes["user"].line, task.nodes["user"]))
            return ""
        with self._errors.collect():
            try:
                return user_of(task, config, self._known[task.label])
            except JobFileError as error:
                self._errors.refuse_unless_in_use(error)
        return ""

    def entries(self) -> list[DeclaredEntry]:
        owners = [(None, self._block), *((task.label, task) for task in self._block.all("task"))]
        blocks = [(task, service) for task, owner in owners for service in owner.all("service")]
        unknown: list[Block] = []
        for task, block in blocks:
            with self._errors.collect(partial(unknown.append, block)):
                self._check_variables(block, task)
        desired = desired_services(self._allocation, self._node, DECLARED_PREFIX)
        if desired.unresolved and not unknown:
            what = f"the name or port of the service {quoted(desired.unresolved[0])} still holds ${{"
            line = next((b.line for _, b in blocks if "${" in b.values.get("name", "") + b.values.get("port", "")), 1)
            self._errors.add(JobFileError(line, f"{what}; write it out"))
        entries = []
        for (_, block), registration in () if desired.unresolved else zip(blocks, desired.registrations, strict=True):
            with self._errors.collect():
                entries.append(self._entry(block, registration))
        return entries

    def _check_variables(self, service: Block, task: str | None) -> None:
        known = self._known[task] if task else self._group_known

        def check(block: Block) -> None:
            names = block.values.keys() - {"body", "task"} - ({"name"} if block is service else set())
            if block.values.get("type") == "script":
                in_task = self._known[self._script_task(block, service, task).name]
                block.check_variables(in_task, "command", "args")
                names -= {"command", "args"}
            block.check_variables(known, *names)

        service.check_variables(ChainMap(known, self._name_parts(task)), "name")
        every(check, service.walk())

    def _script_task(self, check: Block, service: Block, owner: str | None) -> DeclaredTask:
        name = check.values.get("task") or service.values.get("task") or owner
        if name is None:
            example = quoted(next(iter(self.tasks)))
            raise JobFileError(check.line, f"a group service's script needs a task to run in; add task = {example}")
        task = self._named_task(check if "task" in check.values else service, name)
        require_command(task.config, "exec", check.line, "a script check")
        return task

    def _named_task(self, block: Block, name: str) -> DeclaredTask:
        if name not in self.tasks:
            raise block.error("task", f"unknown task {quoted(name)}; {suggest(name, list(self.tasks))}", MissingError)
        if isinstance(self.tasks[name].config, NomadConfig):
            raise block.error("task", f"Nomad runs the task {quoted(name)}; declare this in its job")
        return self.tasks[name]

    def _port(self, label: str, block: Block | None = None) -> int:
        if label in self._ports:
            return self._ports[label].value
        if label.isascii() and label.isdigit() and len(label) <= 5 and 0 < int(label) < 65536:
            return int(label)
        if label and block:
            fix = suggest(label, list(self._ports)) if self._ports else "declare it in the group's network block"
            raise block.error("port", f"unknown port {quoted(label)}; {fix}", MissingError)
        return 0

    def _entry(self, block: Block, registration: Registration) -> DeclaredEntry:
        service, owner = registration.service, registration.task
        check_interpolated(service, block)
        for each in block.walk():
            if "task" in each.values:
                self._named_task(each, each.values["task"])
        self._port(service.port_label, block)
        if service.connect and service.connect.sidecar_service:
            self._port(service.connect.sidecar_service.port, block.all("connect")[0].one("sidecar_service"))
        require_address(service, block, self._other_networks)
        local = (task for task in self.tasks.values() if not isinstance(task.config, NomadConfig))
        tasks = (self.tasks[owner],) if owner else tuple(local)
        if not tasks:
            raise JobFileError(block.line, _NOMAD_REGISTERS_IT)

        # The ID is built from names, not an allocation ID, so a proxy's unit can use the same ID on every host.
        path = [self._job.id, self._block.label, *filter(None, [owner]), service.name]
        entry_id = DECLARED_PREFIX + "-".join(filter(None, [*path, service.port_label]))
        if not addressable(entry_id):
            what = f"Consul would read the ID {quoted(entry_id)} as a path"
            raise JobFileError(block.line, f"{what}; take the / out of its names")
        request = service_request(entry_id, service, self._node.attributes[ADDRESS], self._port)
        checks: dict[str, DeclaredCheck] = {}
        for check, its_block, sent in zip(service.checks, block.all("check"), request["Checks"], strict=True):
            if sent["CheckID"] in checks:
                raise JobFileError(its_block.line, "this check is repeated; keep one, or give them different names")
            runs_in = self._script_task(its_block, block, owner) if check.type == "script" else None
            if not runs_in and not self._port(check.port_label or service.port_label, its_block):
                raise JobFileError(its_block.line, 'this check has no port; add port = "http" to it or to its service')
            for task in tasks if check.check_restart else ():
                require_command(task.config, "restart", its_block.line, f"check_restart of {quoted(task.name)}")
            final = check
            if runs_in:  # A script sees the variables of the task that it runs in, also in a group service.
                script = {name: its_block.values.get(name, ()) for name in ("command", "args")}
                final = check.model_copy(update=interpolated(script, self._known[runs_in.name]))
            checks[sent["CheckID"]] = DeclaredCheck(sent["CheckID"], service.name, final, runs_in, tasks)
        identity = ".".join(quote(part, safe="").replace(".", "%2E") for part in path) if service.connect else ""
        origin = Origin(str(self._file), block.line)
        return DeclaredEntry(entry_id, service, tasks, tuple(checks.values()), request, identity, origin)
