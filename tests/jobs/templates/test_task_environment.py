"""`env` gives what real Nomad gives its own templates, or an error. Every name of a real task is compared."""

import json

import pytest

from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.jobs.desired import desired_services
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.jobs.task_variables import of_nomad_task
from reconciler.model.payload import decoder
from tests.jobs.templates.declaring import AT_ONCE, declare, nomad_block, put_variable, template, tokens
from tests.support.proxy import Proxy, rewrite
from tests.support.sandbox import docker
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually

TEXTS = {
    "task-folder": '{{ env "NOMAD_SECRETS_DIR" }}/key.pem',
    "bridge-address": '{{ env "NOMAD_ALLOC_IP_web" }} {{ env "NOMAD_ALLOC_ADDR_web" }}',
    "task-level-port": 'port={{ env "NOMAD_PORT_old" }}',
    "name-with-dash": '{{ env "log-level" }}|{{ env "NOMAD_UPSTREAM_ADDR_order-db" }}',
}
# Asked for besides the task's own names. Most of them are not set.
MORE_NAMES = """
    log_level NOT_SET NOMAD_META_none NOMAD_PORT_none NOMAD_JOB_PARENT_ID NOMAD_MEMORY_MAX_LIMIT NOMAD_CPU_CORES
    NOMAD_PORT_my-admin NOMAD_HOST_IP_my_admin NOMAD_ALLOC_IP_web NOMAD_META_my-team
    node.unique.name node.region attr.kernel.name meta.none
""".split()  # noqa: SIM905
ONLY_NOMAD_KNOWS = {"NOMAD_TOKEN", "NOMAD_UNIX_ADDR", "NOMAD_PARENT_CGROUP", "CHAINED"}
EACH_NAME = """{{ with nomadVar "nomad/jobs/%s" }}{{ range .names.Value | split " " }}{{ . }} {{ env . | toJSON }}
{{ end }}{{ end }}"""


def probe(name, driver="raw_exec", shell=("/bin/sh",), **network):
    """A job whose task `t` lists its variables, and whose templates give Nomad's value of any name."""
    config = {"image": docker.IMAGE} if driver == "docker" else {}
    old = {} if network else {"Resources": {"Networks": [{"DynamicPorts": [{"Label": "old"}]}]}}
    env = {"log-level": "debug", "CONF": "${NOMAD_TASK_DIR}/a", "AT": "${NOMAD_ADDR_web}", "CHAINED": "${CONF}"}
    blocks = [
        nomad_block(f"local/{file}", text, Wait=AT_ONCE) for file, text in {**TEXTS, "values": EACH_NAME % name}.items()
    ]
    wait = " ".join([*shell[:-1], "sleep 600"])
    command = [*shell, "-c", f"export -p >$NOMAD_TASK_DIR/names; exec {wait}"]
    fields = {"Driver": driver, "Config": config, "KillSignal": "SIGKILL"}
    tasks = [task("t", command=command, Env=env, Templates=blocks, Identity={"Env": True}, **fields, **old)]
    if old:
        second = {"Networks": [{"DynamicPorts": [{"Label": "second"}]}]}
        tasks.append(task("other", command=[*shell, "-c", f"exec {wait}"], Resources=second, **fields))
    ports = [{"Label": "web", "To": 80 if network else 0}, {"Label": "my-admin"}]
    meta = {"my-team": "edge", "where": "${node.datacenter}"}
    return job(name, group(tasks=tasks, Networks=[{"DynamicPorts": ports, **network}], Meta=meta))


def compare(box, cli, spec):
    """Returns Nomad's text of each of TEXTS, and the names that are an error here. Any other name must be equal."""
    variable = f"nomad/jobs/{spec['ID']}"
    put_variable(box, variable, names="NOT_SET")
    [allocation] = box.run_job(spec)
    local = box.host.nomad.data_dir / "alloc" / allocation["ID"] / "t/local"
    listed = eventually((local / "names").read_text, "the task to list its variables")
    names = {line.split()[1].partition("=")[0] for line in listed.splitlines() if line.startswith("export ")}
    # A shell leaves out names with a dash.
    dashed = {name.replace("my_admin", "my-admin") for name in names} | {"log-level"}
    dashed |= {name.replace("_web", "_my-admin") for name in names}
    names = sorted(names | dashed | set(MORE_NAMES))
    put_variable(box, variable, names=" ".join(names))
    eventually(lambda: len((local / "values").read_text().splitlines()) == len(names), "Nomad to render every name")
    nomads = dict(line.split(" ", 1) for line in (local / "values").read_text().splitlines())

    out, texts = cli.folder / spec["ID"], TEXTS | {name: f'{{{{ env "{name}" }}}}' for name in names}
    blocks = [template(out / name, data=text) for name, text in texts.items()]
    jobs = declare(cli.folder / "jobs", "a", "nomad", {"job": spec["ID"], "task": "t"}, *blocks)
    rows = cli("render", "--json", "--no-consul", "--jobs", jobs).json["templates"]
    box.nomad.stop_job(spec)

    errors = {row["destination"].rpartition("/")[2]: row["error"] for row in rows if row["error"]}
    assert all(f"{name} is not known: " in error for name, error in errors.items()), errors
    expected = {name: json.loads(value) for name, value in nomads.items() if name not in errors}
    rendered = {name: (local / name).read_text() for name in TEXTS}
    assert {file.name: file.read_text() for file in out.iterdir()} == expected | rendered
    assert {name for name in errors if name.startswith("NOMAD_") or name == "CHAINED"} <= ONLY_NOMAD_KNOWS
    assert errors.keys() >= {"NOMAD_TOKEN", "CHAINED"} and expected.keys() >= {"CONF", "AT", "meta.none"}
    return rendered, errors.keys()


def test_a_raw_exec_task_has_nomads_values_and_the_clients_own_are_errors(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(consul=False, nomad_version=nomad_version)
    texts, errors = compare(box, new_cli(box, env=tokens(box)), probe("plain"))
    assert texts["task-folder"].startswith(str(box.host.nomad.data_dir)) and texts["name-with-dash"] == "debug|"
    assert texts["task-level-port"].removeprefix("port=").isdigit()
    assert errors >= {"PATH", "NOT_SET"}


@pytest.mark.full
def test_docker_and_exec_tasks_have_nomads_values(new_sandbox, new_cli):
    box, shell = new_sandbox(containers=True, consul=False), (docker.BUSYBOX, "sh")
    cli = new_cli(box, box.host, env=tokens(box))

    texts, errors = compare(box, cli, probe("bridged", "docker", shell, Mode="bridge"))
    address, with_port = texts["bridge-address"].split()
    assert address.startswith("172.26.") and with_port == f"{address}:80"
    assert texts["task-folder"] == "/secrets/key.pem" and errors <= ONLY_NOMAD_KNOWS

    texts, errors = compare(box, cli, probe("chrooted", "exec", shell))
    assert texts["task-folder"] == "/secrets/key.pem" and "NOT_SET" in errors


def test_an_upstream_keeps_its_dash_and_a_service_is_named_by_a_variable_with_one(cluster, new_cli, run_job, tmp_path):
    """A sidecar needs Envoy, so a proxy adds the upstream to the real allocation."""
    server = task("t", services=[service("dash-${log-level}")], Env={"log-level": "debug"})
    [allocation] = run_job(job("dashed", group(tasks=[server])))
    [entry] = cluster.entries(allocation)
    whole = decoder(Allocation)(json.dumps(cluster.nomad.api.get(f"/v1/allocation/{allocation['ID']}")))
    desired = desired_services(whole, NomadNode.model_validate(cluster.host.nomad.node()))
    assert "-dash-debug-" in entry and [registration.id for registration in desired.registrations] == [entry]

    def with_upstream(allocations):
        proxy = {"Upstreams": [{"DestinationName": "order-db", "LocalBindPort": 5432}]}
        for each in allocations:
            each["Job"]["TaskGroups"][0]["Services"] = [{"Name": "a", "Connect": {"SidecarService": {"Proxy": proxy}}}]
        return allocations

    block = template(tmp_path / "out", data=TEXTS["name-with-dash"])
    jobs = declare(tmp_path / "jobs", "a", "nomad", {"job": "dashed", "task": "t"}, block)
    with Proxy(cluster.host.nomad) as proxy:
        proxy.on("/v1/node/.*/allocations", rewrite(with_upstream))
        new_cli(cluster)("render", "--jobs", jobs, env={"NOMAD_ADDR": proxy.url, **tokens(cluster)})
    assert (tmp_path / "out").read_text() == "debug|127.0.0.1:5432"


@pytest.mark.parametrize(
    ("fields", "resources", "name", "why"),
    [
        ({}, {}, "NOT_SET", ""),
        ({"Templates": [{"Envvars": True}]}, {}, "NOT_SET", "env = true"),
        ({}, {"Devices": [{"Name": "gpu"}]}, "NVIDIA_VISIBLE_DEVICES", "devices"),
        ({"Env": {"KEY": "${secret.db.key}"}}, {}, "KEY", "refers to secret.db.key"),
        ({"Driver": "exec2"}, {}, "NOMAD_TASK_DIR", "where the exec2 driver puts it"),
        ({}, {}, "NOMAD_ALLOC_IP_web", "has not reported"),
    ],
)
def test_a_name_that_something_unseen_may_set_is_unknown(fields, resources, name, why):
    """The allocation is written by hand, since devices, secrets and exec2 need plugins."""
    groups = [{"Name": "g", "Tasks": [{"Name": "t", "Driver": "docker", **fields}]}]
    raw = {"ID": "a", "DesiredStatus": "run", "ClientStatus": "pending", "TaskGroup": "g"}
    raw |= {"Job": job("j", *groups), "AllocatedResources": {"Shared": {}, "Tasks": {"t": resources}}}
    allocation = decoder(PlacedAllocation)(json.dumps(raw))
    found = of_nomad_task(allocation, NomadNode(id="n"), allocation.tasks["t"], "/nomad/a", {}).why_unknown(name)
    assert why in found if why else not found
