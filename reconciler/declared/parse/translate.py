"""Translates a job file into tasks and entries, with the job model and interpolation that the sweep uses."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from reconciler.declared.consul_requests import service_request
from reconciler.declared.host_node import ADDRESS, stable_id
from reconciler.declared.parse.blocks import Block, job_block
from reconciler.declared.parse.errors import Errors, JobFileError, MissingError, every, quoted, suggest
from reconciler.declared.parse.json_text import parse_json
from reconciler.declared.parse.services import check_interpolated, name_parts, service_of
from reconciler.declared.parse.syntax import ReadFile
from reconciler.declared.parse.tasks import (
    destination_warnings,
    driver_config,
    require_command,
    restart_policy,
    template_of,
)
from reconciler.model.allocation import AllocatedResources, Allocation, NomadNode, Port, SharedResources
from reconciler.model.entry import DECLARED_PREFIX, addressable
from reconciler.model.jobs.declared_job import DeclaredCheck, DeclaredEntry, DeclaredJob
from reconciler.model.jobs.declared_task import DeclaredTask, DriverConfig, NomadConfig, Origin, SystemdConfig
from reconciler.model.jobs.desired import Registration, desired_services, interpolated
from reconciler.model.jobs.environment import environment, node_variables, variables
from reconciler.model.jobs.job import Check, Job, Service, Task, TaskGroup

_NOMAD_REGISTERS_IT = "Nomad registers the services of its own tasks; move this one to its job"


def translate(text: str, file: Path, node: NomadNode, read_file: ReadFile = lambda _: None) -> DeclaredJob:
    """Raises BrokenFileError, with the file, line and fix of each error. `read_file` reads what the file refers to."""
    errors = Errors(file)
    with errors.all_or_nothing():
        if is_json := text.lstrip().startswith(("{", "[")) or file.suffix.lower() == ".json":
            body = parse_json(text)
        else:
            from reconciler.declared.parse.hcl.reader import parse_hcl  # Loading its grammar takes up to two seconds.

            body = parse_hcl(text, file, read_file, errors)
        return _job(job_block(body, errors, json=is_json), file, node, errors)


def _job(block: Block, file: Path, node: NomadNode, errors: Errors) -> DeclaredJob:
    job_id = block.values.get("id") or block.label
    job = Job(**block.values | {"id": job_id, "name": block.values.get("name") or job_id})
    # Nomad gives a task outside any group a group of its own.
    lone = [Block("group", task.label, task.line, blocks={"task": [task]}) for task in block.all("task")]
    groups = []
    for group in (*block.all("group"), *lone):
        with errors.collect():
            groups.append(_GroupTranslator(job, block, group, file, node, errors))
    if not block.all("group") and not lone:
        raise MissingError(block.line, 'this job has no group; add group "name" { ... } with a task')
    if clash := next((g for g in lone if any(g.label == other.label for other in block.all("group"))), None):
        errors.add(
            JobFileError(clash.line, f"a group is also named {quoted(clash.label)}; move this task into a group")
        )
    ignored = sorted((Origin(str(file), item.line), item.name) for each in block.walk() for item in each.no_effect)
    tasks = tuple(task for group in groups for task in group.tasks.values())
    entries = tuple(entry for group in groups for entry in group.entries())
    warnings = tuple(destination_warnings(template for task in tasks for template in task.templates))
    if job_id != block.label and not block.values.get("name"):
        what = f"this job is named {quoted(job_id)} after its id, but Nomad would name it {quoted(block.label)}"
        warnings += (f"{Origin(str(file), block.nodes['id'].line)}: {what}; set its `name`",)
    return DeclaredJob(job_id, Origin(str(file), block.line), tasks, entries, tuple(ignored), warnings)


class _GroupTranslator:
    """Translates one group, as if this host ran a single allocation of it.

    After an error it goes on with a stand-in for the broken part, only to find the other errors.
    """

    def __init__(self, job: Job, job_block: Block, block: Block, file: Path, node: NomadNode, errors: Errors) -> None:
        self._job, self._block, self._file, self._node, self._errors = job, block, file, node, errors
        if not block.all("task"):
            raise MissingError(block.line, 'this group has no task; add task "name" { ... } with a driver')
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
        return name_parts(self._job.name, self._block.label, task)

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
            env, of_node = (
                environment(self._allocation, self._node, model),
                node_variables(self._node, self._job.region),
            )
            with collect():
                task = replace(task, env=env, node_variables=of_node, restart=restart_policy(self._block, block))
        elif service := block.one("service"):
            self._errors.add(JobFileError(service.line, _NOMAD_REGISTERS_IT))
        templates = []
        for template in block.all("template"):
            with collect():
                templates.append(template_of(template, config, None if in_nomad else known, self._file))
        return replace(task, templates=tuple(templates))

    def entries(self) -> list[DeclaredEntry]:
        owners = [(None, self._block), *((task.label, task) for task in self._block.all("task"))]
        blocks = [(task, service) for task, owner in owners for service in owner.all("service")]
        unknown: list[Block] = []
        for task, block in blocks:
            with self._errors.collect(partial(unknown.append, block)):
                self._check_variables(block, task)
        desired = desired_services(self._allocation, self._node, DECLARED_PREFIX)
        if desired.unresolved and not unknown:
            name = quoted(desired.unresolved[0])
            line = next((b.line for _, b in blocks if "${" in b.values.get("name", "") + b.values.get("port", "")), 1)
            self._errors.add(
                JobFileError(line, f"the name or port of the service {name} still holds ${{; write it out")
            )
        entries = []
        for (_, block), registration in () if desired.unresolved else zip(blocks, desired.registrations, strict=True):
            with self._errors.collect():
                entries.append(self._entry(block, registration))
        return entries

    def _check_variables(self, service: Block, task: str | None) -> None:
        known = set(self._known[task] if task else self._group_known)

        def check(block: Block) -> None:
            names = block.values.keys() - {"body", "task"} - ({"name"} if block is service else set())
            if block.values.get("type") == "script":
                in_task = self._known[self._script_task(block, service, task).name]
                block.check_variables(set(in_task), "command", "args")
                names -= {"command", "args"}
            block.check_variables(known, *names)

        service.check_variables(known | self._name_parts(task).keys(), "name")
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
            raise block.missing("task", f"unknown task {quoted(name)}; {suggest(name, list(self.tasks))}")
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
            raise block.missing("port", f"unknown port {quoted(label)}; {fix}")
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
        local = (task for task in self.tasks.values() if not isinstance(task.config, NomadConfig))
        tasks = (self.tasks[owner],) if owner else tuple(local)
        if not tasks:
            raise JobFileError(block.line, _NOMAD_REGISTERS_IT)

        # The ID is built from names, not an allocation ID, so a proxy's unit can use the same ID on every host.
        path = [self._job.id, self._block.label, *filter(None, [owner]), service.name]
        entry_id = DECLARED_PREFIX + "-".join(filter(None, [*path, service.port_label]))
        if not addressable(entry_id):
            raise JobFileError(
                block.line, f"Consul would read the ID {quoted(entry_id)} as a path; take the / out of its names"
            )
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
            final = _with_script(check, its_block, self._known[runs_in.name]) if runs_in else check
            checks[sent["CheckID"]] = DeclaredCheck(sent["CheckID"], service.name, final, runs_in, tasks)
        identity = ".".join(quote(part, safe="").replace(".", "%2E") for part in path) if service.connect else ""
        origin = Origin(str(self._file), block.line)
        return DeclaredEntry(entry_id, service, tasks, tuple(checks.values()), request, identity, origin)


def _with_script(check: Check, block: Block, known: Mapping[str, str]) -> Check:
    """A script sees the variables of the task that it runs in, also in a group service."""
    script = interpolated(Check(command=block.values["command"], args=block.values.get("args", ())), known)
    return check.model_copy(update={"command": script.command, "args": script.args})
