"""Settings that cannot simply be ignored, and jobs that are too large."""

import json
import re
import tracemalloc

import pytest

from reconciler.jobs.files.folder import JobFolder, read_paths
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.last_good import LastGood, Version
from reconciler.model.errors import ConfigError
from tests.jobs.declared.declared_host import job, script, service, write
from tests.jobs.declared.parse.test_job_files import read
from tests.jobs.declared.samples import API_JSON, HCL


def task(*body, name="t", command='["env"]'):
    config = f'config {{\nrunning = ["true"]\nrestart = ["true"]\nexec = {command}\n}}'
    return "\n".join([f'task "{name}" {{', 'driver = "command"', config, *body, "}"])


def ignored(declared):
    return [name for _, name in declared.no_effect]


def tcp(*body):
    return "\n".join(["check {", 'type = "tcp"', 'interval = "5s"', 'timeout = "1s"', *body, "}"])


@pytest.mark.parametrize(
    "text",
    [
        HCL.replace("count = 2", "count = 0"),
        'variable "on" { default = false }\n' + HCL.replace("count = 2", "count = var.on ? 1 : 0"),
        API_JSON.replace('"Name": "lb"', '"Name": "lb", "Count": 0'),
    ],
    ids=["literal", "variable", "api"],
)
def test_a_group_with_a_count_of_0_declares_nothing(text):
    declared = read(text)
    assert (declared.entries, declared.tasks) == ((), ()) and "count" not in map(str.lower, ignored(declared))


def test_a_count_of_0_leaves_other_groups_and_hides_no_error():
    text = job("a", "count = 0", service("off"), task(), "}", 'group "other" {', service("on"), task())
    assert [entry.service.name for entry in read(text).entries] == ["on"]
    with pytest.raises(ConfigError, match="not a valid service name"):
        read(text.replace('"off"', '"o_ff"'))


def test_a_count_that_may_not_be_0_removes_nothing():
    unreadable = read(HCL.replace("count = 2", "count = max(0, 1)"))
    assert unreadable.entries and "taken as 1" in unreadable.warnings[0]
    assert read(HCL.replace("count = 2", "count = 0").replace("group", "multiregion {}\ngroup", 1)).entries


def on_lan(*body):
    return job("a", *body, task(), http=80, admin=81).replace("static = 80", '\nstatic = 80\nhost_network = "lan"\n')


def test_host_network_has_no_effect_where_its_address_is_not_needed():
    declared = read(on_lan(service("a", 'port = "http"', 'address = "192.0.2.7"'), service("b", 'port = "admin"')))
    assert declared.entries[0].request["Address"] == "192.0.2.7" and ignored(declared) == ["host_network"]
    assert read(on_lan(service("a", 'port = "http"')).replace('"lan"', '"default"')).entries


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (['port = "http"'], "add address ="),
        (['port = "admin"', tcp('port = "http"')], "add address ="),
        (['port = "admin"', 'connect {\nsidecar_service { port = "http" }\n}'], "add address ="),
        (['port = "http"', 'address = "${NOMAD_IP_http}"'], "write the address out"),
        (['tags = ["${NOMAD_HOST_ADDR_http}"]'], "write the address out"),
    ],
)
def test_the_address_of_a_host_network_is_never_guessed(body, words):
    with pytest.raises(ConfigError, match=f"host_network.*{words}"):
        read(on_lan(service("a", *body)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (service("a", "port = 80", "check_restart { limit = 3 }", tcp("check_restart { limit = 0 }")), "limit = 0"),
        (
            service(
                "a",
                "port = 80",
                "check_restart { ignore_warnings = true }",
                tcp("check_restart { ignore_warnings = false }"),
            ),
            "ignore_warnings = false",
        ),
        (service("a", "weights { warning = 0 }"), "warning = 0"),
        ('consul { namespace = "team" }', "namespace"),
        ('vault { cluster = "other" }', "cluster"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_line_that_nomad_takes_otherwise_gets_a_warning(body, words):
    text = job("a", body, task())
    [warning] = read(text).warnings
    assert words in warning and words in text.splitlines()[int(warning.split(":")[1]) - 1]


def test_lines_that_nomad_takes_alike_get_none():
    checked = service("a", "port = 80", "weights { warning = 1 }", tcp("check_restart { limit = 0 }"))
    assert not read(job("a", 'consul { cluster = "default" }', "vault {}", checked, task())).warnings


PROBE = service("web", script("probe", "id"))
DOCKER = '["docker", "exec", "db"]'
ON_CHANGE = 'template {\ndata = "x"\ndestination = "/x"\nchange_mode = "script"\nchange_script { command = "x" }\n}'


def test_a_user_matters_only_to_a_task_that_runs_scripts():
    user = 'user = "${NOMAD_JOB_NAME}"'
    of_group = service("web", script("probe", "id", more='task = "t"'))
    for body in ([task(user, PROBE)], [task(user, ON_CHANGE)], [of_group, task(user)]):
        declared = read(job("a", *body))
        assert (declared.tasks[0].user, ignored(declared)) == ("a", [])
    assert ignored(read(job("a", task("user = uuidv4()", command=DOCKER)))) == ["user"]


@pytest.mark.parametrize(
    ("user", "command", "words"),
    [
        ('"db"', DOCKER, "name the user in that command"),
        ('"db"', '["env", "A=1", "docker", "exec", "db"]', "name the user in that command"),
        ('"${nothing}"', '["env"]', "is not a user"),
        ("uuidv4()", '["env"]', "not supported"),
    ],
)
def test_a_user_that_cannot_be_applied_is_an_error(user, command, words):
    with pytest.raises(ConfigError, match=words):
        read(job("a", task(f"user = {user}", PROBE, command=command)))


@pytest.mark.parametrize(
    "text",
    [
        job("a", task('user = "db"', PROBE, command=DOCKER)),
        job("a", task(PROBE)).replace("group", 'id = "b"\ngroup', 1),
    ],
    ids=["user", "id"],
)
def test_a_file_that_an_earlier_release_accepted_is_reported_and_stays_in_use(tmp_path, text):
    jobs, state = tmp_path / "jobs", tmp_path / "state"
    jobs.mkdir(mode=0o755)
    write(jobs / "a.hcl", text)
    assert not JobFolder(jobs, state).read(host_node(), {}, remember=True).jobs
    LastGood(jobs, state).save({"a.hcl": Version(text)}, set())
    for _ in range(2):
        snapshot = JobFolder(jobs, state).read(host_node(), {}, remember=True)
        assert len(snapshot.errors) == 1 and snapshot.entries[0].checks[0].runs_in.user == ""


@pytest.mark.parametrize("name", ["db.vars.hcl", "db.vars.json", "db.tfvars", "db.var", "db.vars", "db.nomad.hcl.vars"])
def test_the_advice_for_a_misnamed_var_file_is_a_name_that_is_read(tmp_path, name):
    tmp_path.chmod(0o755)
    write(tmp_path / "db.nomad.hcl", 'variable "role" { default = "a" }\n' + job("db", service("${var.role}"), task()))
    write(tmp_path / name, '{"role": "b"}' if name.endswith("json") else 'role = "b"')
    snapshot = read_paths([tmp_path], host_node())
    [advice] = (*snapshot.errors, *snapshot.warnings)
    (tmp_path / name).unlink()
    write(tmp_path / re.search(r"name it ([\w.]+)", advice)[1], 'role = "b"')
    snapshot = read_paths([tmp_path], host_node())
    assert (snapshot.entries[0].service.name, snapshot.errors, snapshot.warnings) == ("b", (), ())


def sized(ports=0, tasks=1, meta=None, env=None, tags=()):
    """In JSON, which is quick to parse."""
    one = {"driver": "systemd", "config": {"unit": "a"}, "env": env or {}}
    group = {
        "network": {"port": {f"p{number}": {"static": number + 1} for number in range(ports)}},
        "task": {f"t{number}": one for number in range(tasks)} | {"t0": one | {"service": {"tags": list(tags)}}},
    }
    return json.dumps({"job": {"a": {"meta": meta or {}, "group": {"g": group}}}})


@pytest.mark.parametrize(
    "shape",
    [
        {"ports": 1000, "tasks": 300},
        {"meta": {f"k{number}": "v" for number in range(2000)}, "tasks": 300},
        {"meta": {"a-b": "x" * 50_000}, "env": {"B": "${NOMAD_META_A_B}" * 2000}},
        {"meta": {"a": "x" * 1000}, "env": {"B": "${NOMAD_META_a}" * 300}, "tags": ["${B}" * 300]},
    ],
    ids=["ports", "meta", "env", "tags"],
)
def test_a_job_whose_variables_multiply_is_refused_before_they_take_memory(shape):
    text = sized(**shape)
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="split it into smaller groups"):
            read(text)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [{"ports": 100, "tasks": 100}, {"ports": 3000}, {"tasks": 1000}], ids=str)
def test_a_job_that_is_only_large_is_read(shape):
    assert len(read(sized(**shape)).tasks) == shape.get("tasks", 1)
