"""Templates attached to tasks that real Nomad runs."""

from uuid import uuid4

import pytest

from tests.jobs.templates.declaring import (
    QUICKLY,
    HostTask,
    becomes,
    declare,
    hup,
    replace,
    reports,
    template,
    text_of,
    tokens,
)
from tests.support.policies import each_rule, policy, without
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import group, job, task
from tests.support.wait import consistently, eventually


@pytest.fixture(scope="module")
def box(new_module_sandbox, nomad_version):
    return new_module_sandbox(nomad_version=nomad_version)


@pytest.fixture(scope="module")
def without_consul(new_module_sandbox):
    return new_module_sandbox(consul=False)


@pytest.fixture
def submit():
    """`submit(box, job)`; the job is stopped after the test."""
    submitted = []
    yield lambda box, spec: submitted.append((box, spec)) or box.nomad.submit(spec)
    for box, spec in submitted:
        box.nomad.stop_job(spec)


def running(box, spec, count):
    return [allocation["ID"] for allocation in box.nomad.wait_for(spec, "running", count)]


def sleeper(count=1, **fields):
    name = f"sleeper-{uuid4().hex[:8]}"
    spec = job(name, group(tasks=[task(command=["/bin/sleep", "600"])], count=count, **fields))
    return spec, {"job": name, "task": "server"}


def test_a_first_file_sends_no_signal_and_a_change_restarts_the_task_in_place(box, new_cli, submit, tmp_path):
    spec, config = sleeper(Update=QUICKLY)
    source = tmp_path / "source"
    source.write_text('{{ env "NOMAD_PORT_http" }}')
    destination = f"{tmp_path}/${{NOMAD_ALLOC_ID}}/port"
    jobs = declare(tmp_path / "jobs", "a", "nomad", config, template(destination, source=source, change_mode="restart"))
    submit(box, spec)
    [allocation] = running(box, spec, 1)
    whole = box.nomad.api.get(f"/v1/allocation/{allocation}")
    cli, out = new_cli(box, env=tokens(box)), tmp_path / allocation / "port"

    def restarts():
        return box.nomad.api.get(f"/v1/allocation/{allocation}")["TaskStates"]["server"]["Restarts"]

    with Proxy(box.host.nomad) as proxy:
        daemon = cli.daemon("--jobs", jobs, env={"NOMAD_ADDR": proxy.url})
        becomes(out, str(whole["AllocatedResources"]["Shared"]["Ports"][0]["Value"]))
        consistently(lambda: proxy.count("/restart") == 0, "no restart for a first file", seconds=1.5)
        replace(source, "changed")
        eventually(lambda: restarts() == 1, "one restart")

        # A list that lacks the allocation, and a lookup that fails, do not prove that it is over.
        proxy.on("/v1/node/.*/allocations", rewrite(lambda _: []))
        proxy.on("/v1/allocation/", respond(500, "No cluster leader"))
        daemon.stop()
        cli("render", "--jobs", jobs, env={"NOMAD_ADDR": proxy.url})
        assert text_of(out) == "changed"
        # Nor does one answer that it is unknown, as from a restored server, while its client has its folder.
        proxy.on("/v1/allocation/", respond(404, "alloc not found", {"X-Nomad-Index": "1"}))
        cli("render", "--jobs", jobs, env={"NOMAD_ADDR": proxy.url})
        assert text_of(out) == "changed"

    box.nomad.stop_job(spec)
    box.nomad.wait_for(spec, "complete", 1)
    assert cli("render", "--jobs", jobs).code == 0
    assert not out.parent.exists() and tmp_path.exists()


def test_mistakes_in_attaching_are_named_and_write_nothing(box, new_cli, submit, tmp_path):
    spec, config = sleeper(2, Meta={"where": "../escaped"})
    out, jobs = tmp_path / "out", tmp_path / "jobs"
    blocks = [
        template(out / "shared", data='{{ env "NOMAD_PORT_http" }}'),
        template(out / "${NOMAD_META_where}", data="x"),
        template(out / "${NOMAD_ALOC_ID}", data="x"),
    ]
    declare(jobs, "a", "nomad", config, *blocks)
    declare(jobs, "b", "nomad", config | {"task": "sever"}, template(out / "typo", data="x"))
    declare(jobs, "c", "nomad", config | {"job": "not-submitted"}, template(out / "later", data="x"))
    submit(box, spec)
    running(box, spec, 2)

    result = new_cli(box, env=tokens(box))("render", "--jobs", jobs)
    for words in ("share one file", "out of its folder", "no variable NOMAD_ALOC_ID", "no task sever; it has server"):
        assert words in result.stderr
    assert result.code == 1 and "unplaced" in result.stdout and "later" not in result.stderr
    assert "warning: c/g/t: Nomad has no job not-submitted in the namespace default" in result.stderr
    assert not out.exists() and not (tmp_path / "escaped").exists()


def test_the_daemon_logs_a_job_that_nomad_lacks_and_stays_well(without_consul, new_cli, tmp_path):
    jobs = declare(tmp_path / "jobs", "a", "nomad", {"job": "misspelt", "task": "t"}, hup(tmp_path / "out", data="x"))
    daemon = new_cli(without_consul, env=tokens(without_consul)).daemon("--no-consul", "--jobs", jobs)
    eventually(lambda: "a/g/t: Nomad has no job misspelt" in daemon.log, "the warning")
    reports(daemon)


@pytest.mark.parametrize("fault", ["no node", "no allocations"])
@pytest.mark.full
def test_templates_do_not_scan_nomads_nodes_at_every_retry(box, new_cli, tmp_path, fault):
    jobs = declare(tmp_path / "jobs", "a", "nomad", {"job": "any", "task": "t"}, hup(tmp_path / "out", data="x"))
    with Proxy(box.nomad.server) as proxy:
        if fault == "no node":
            proxy.on("^GET /v1/nodes", rewrite(lambda _: []))
        else:
            proxy.on("^GET /v1/node/.*/allocations", respond(500, "No cluster leader"))
        env = {"NOMAD_ADDR": proxy.url, **tokens(box)}
        daemon = new_cli(box, env=env).daemon("--jobs", jobs, wait=False)
        eventually(lambda: "cannot follow a Nomad task" in daemon.log, "the first try")
        # Templates retry every second, and search after 0, 2, 6 and 14 seconds. The pass searches too.
        consistently(lambda: proxy.count("^GET /v1/nodes.*filter=") <= 6, "few scans", seconds=8)
        proxy.clear()
        eventually(lambda: "Nomad has no job any" in daemon.log, "the node to be found")


def test_an_allocation_gives_its_upstreams_as_soon_as_it_is_placed(box, new_cli, submit, tmp_path):
    """A sidecar needs Envoy and CNI, so a proxy adds the upstream to the real allocation."""
    spec, config = sleeper()
    spec["TaskGroups"][0]["Tasks"][0]["Templates"] = [
        {"EmbeddedTmpl": '{{ nomadVar "nomad/jobs" }}', "DestPath": "local/keeps-it-pending"}
    ]
    upstream = {"DestinationName": "db-main", "LocalBindPort": 5432}

    def with_upstream(allocations):
        for allocation in allocations:
            connect = {"SidecarService": {"Proxy": {"Upstreams": [upstream]}}}
            allocation["Job"]["TaskGroups"][0]["Services"] = [{"Name": "app", "Connect": connect}]
        return allocations

    text = '{{ env "NOMAD_UPSTREAM_ADDR_db_main" }}'
    jobs = declare(tmp_path / "jobs", "a", "nomad", config, hup(tmp_path / "out", data=text))
    submit(box, spec)
    box.nomad.wait_for(spec, "pending", 1)
    with Proxy(box.host.nomad) as proxy:
        proxy.on("/v1/node/.*/allocations", rewrite(with_upstream))
        assert new_cli(box, env=tokens(box))("render", "--jobs", jobs, env={"NOMAD_ADDR": proxy.url}).code == 0
    assert text_of(tmp_path / "out") == "127.0.0.1:5432"
    box.nomad.wait_for(spec, "pending", 1)


def test_variables_that_the_token_may_not_list_are_an_error_and_never_empty(without_consul, new_cli, tmp_path):
    box, out, host_task = without_consul, tmp_path / "out", HostTask(tmp_path)
    box.nomad.api.put("/v1/var/routes/one", {"Items": {"a": "b"}})
    jobs = host_task.declare(template(out, data='{{ len (nomadVarList "routes") }} {{ len (nomadVarList "none") }}'))

    def render(**env):
        return new_cli(box, env=env)("render", "--no-consul", "--jobs", jobs)

    assert render(**tokens(box)).code == 0 and text_of(out) == "1 0"
    result = render(NOMAD_TOKEN=box.nomad.create_token(policy("nomad-read")).secret)
    assert text_of(out) == "1 0" and result.code == 1 and 'path "routes*"' in result.stderr


@each_rule("nomad-templates")
def test_each_nomad_rule_is_needed(without_consul, new_cli, submit, tmp_path, rule):
    box, (spec, config) = without_consul, sleeper()
    (tmp_path / "out").write_text("old")
    blocks = [
        template(tmp_path / "out", data="new", change_mode="restart"),
        template(tmp_path / "v", data="{{ nomadVarExists `a` }}"),
        template("local/in-the-tasks-folder", data="x", change_mode="noop"),
    ]
    jobs = declare(tmp_path / "jobs", "a", "nomad", config, *blocks)
    submit(box, spec)
    running(box, spec, 1)
    token = box.nomad.create_token(without(rule, "nomad-read", "nomad-templates"))
    result = new_cli(box, env={"NOMAD_TOKEN": token.secret})("render", "--no-consul", "--jobs", jobs)
    assert result.code == 1 and rule.replace('path "*"', 'path "a"') in result.stderr
