"""Reading one job file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.parse.translate import translate
from reconciler.jobs.files.unique_names import UniqueNames
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.declared_task import NomadConfig, SourceVariable, Wait
from tests.jobs.declared.declared_host import write
from tests.jobs.declared.samples import API_JSON, DATA, HCL, HCL_JSON
from tests.support.cli import ROOT


def read(text):
    job = translate(text, Path("/jobs/edge"), host_node())
    UniqueNames().add(job)
    return job


def test_the_three_forms_give_the_same_interpolated_job():
    job = read(HCL)
    [entry], [task] = job.entries, job.tasks
    assert entry.id == "_reconciler-edge-lb-edge-http-http" and entry.request["Tags"] == ["front", "café"]
    assert entry.checks[0].check.args == ("deep", "${HOME}") and entry.request["Checks"][0]["TTL"] == "41000ms"
    [template] = task.templates
    assert (template.destination, template.data, template.origin.line) == ("/etc/haproxy/deep.cfg", DATA, 36)
    assert [(origin.line, name) for origin, name in job.no_effect] == [(4, "count"), (29, "resources")]
    unwrapped = json.dumps(json.loads(API_JSON)["Job"]).replace("8080", "8080.0")
    for other in map(read, (HCL_JSON, API_JSON, unwrapped, HCL.replace("EOT", "EOT  "))):
        assert other.tasks == job.tasks
        assert (other.entries[0].request, other.entries[0].checks) == (entry.request, entry.checks)


SYSTEMD = 'driver = "systemd"\n      config { unit = "haproxy.service" }'
MISTAKES = [
    ("count = 2", "count = = 2", 4, "syntax error"),
    ('port = "http"', "port = 'http'", 10, "double quotes"),
    ('port = "http"', 'port = "http', 10, "string has no end"),
    ("  }\n}\n", "  }\n", 41, "ends too early"),
    ("        EOT", "        EOF", 35, "end the heredoc"),
    ('"café"', r'"a\.b"', 11, "not an escape"),
    ("interval =", "intervall =", 17, 'unknown attribute "intervall" in check; did you mean "interval"?'),
    ('port = "http"', "tgas = []", 10, 'did you mean "tags"?'),
    ("connect {", "konnekt {", 21, 'unknown block "konnekt"'),
    ('port = "http"', 'port = "http"\nport = "http"', 11, "repeated (first on line 10)"),
    ('{ MODE = "deep" }', "{\nMODE = 1\nMODE = 2\n}", 30, '"MODE" is repeated'),
    ('{ MODE = "deep" }', "{ MODE = 1 }\nenv { MODE = 2 }", 29, '"MODE" is repeated'),
    ("sidecar_service {}", "sidecar_service {}\nsidecar_service {}", 23, "repeated"),
    ("NOMAD_META_tier", "NOMAD_META_teir", 11, 'did you mean "NOMAD_META_tier"?'),
    ('"café"', '"${MODE}"', 11, "unknown variable ${MODE}"),
    ('"café"', "locals.name", 11, 'did you mean "local.name"?'),
    ('"deep"', '"${nothing}"', 28, "unknown variable"),
    ('"front"', '"${nothing}"', 2, "unknown variable"),
    ("/${MODE}.cfg", "/${NOMAD_TASK_DIR}.cfg", 31, "unknown variable"),
    ('port = "http"', 'port = "htpp"', 10, 'unknown port "htpp"; did you mean "http"?'),
    ("sidecar_service {}", 'sidecar_service { port = "x" }', 22, "unknown port"),
    ("{ static = 8080 }", "{}", 6, "add static ="),
    ("8080", "80800", 6, "from 1 to 65535"),
    ('task     = "haproxy"', 'task = "nginx"', 14, 'unknown task "nginx"; use one of haproxy'),
    ('task     = "haproxy"', "", 12, "needs a task to run in"),
    ('task "haproxy"', 'service {\nname = "edge-http"\nport = "http"\n}\ntask "haproxy"', 25, "duplicate service"),
    ('port = "http"', "port = var.port", 10, '"var.port" is not declared'),
    ('port = "http"', 'port = "${var.port}"', 10, "not declared"),
    ('"café"', '"${uuidv4()}"', 11, "not supported"),
    ("8080", "8000 / 3", 6, "gives a whole number"),
    ("%%{+Q}o", "%{ if a }", 37, "not supported"),
    ('job "edge"', 'variable "x" {}\njob "edge"', 1, "has no value"),
    ('"10s"', "10", 17, "with a unit"),
    ('interval = "10s"', "", 12, 'add interval = "10s"'),
    ("-http", "_http", 9, "not a valid service name"),
    ('"systemd"', '"docker"', 26, '"systemd" or "command" or "nomad"'),
    ("haproxy.service", "*", 27, "not the name of a unit"),
    ('job "edge"', 'job "a/../b"', 9, "not a valid service name"),
    ('group "lb"', 'group "a/../b"', 8, "as a path"),
    (
        SYSTEMD,
        'driver = "command"\nconfig = { running = ["a"], exec = ["a"], restart = ["a"] }',
        30,
        'needs the task\'s "signal" command',
    ),
    (SYSTEMD, 'driver = "nomad"\nconfig = { job = "a", task = "b" }', 14, "Nomad runs the task"),
    ("validate ", "env = true\nvalidate ", 32, "no task is started here"),
    ("validate ", 'source = "x"\nvalidate ', 37, "exactly one"),
    ("/etc/haproxy/", "local/", 31, "absolute path"),
    ("/etc/haproxy/${MODE}.cfg", "/jobs/edge", 31, "would overwrite this job file"),
    ("validate ", 'source_key = "x"\nvalidate ', 37, "exactly one"),
    ("/etc/haproxy/${MODE}.cfg", "/etc/haproxy/", 31, "it is a folder"),
    ("count = 2", 'dynamic "service" {}', 4, "write each block out"),
    ('job "edge"', 'job "${local.name}"', 1, "needs a plain name"),
    ("count = 2", 'count = "2\nservice {} # "', 4, "string has no end"),
    (HCL, 'name = "shop"', 1, "name it as its job file, but ending in .vars"),
    (HCL, HCL_JSON.replace("{{ env", "${2}{{ env"), 59, "not supported in JSON"),
    (HCL, HCL_JSON.replace("{{ env", "${lower(x)}{{ env"), 59, "not supported in JSON"),
    ("SIGUSR2", "USR3", 34, "name of a signal"),
    ("count = 2", "count = " + "[" * 5000 + "]" * 5000, 4, "more than 32 levels"),
    ("count = 2", "update {" * 5000 + "}" * 5000, 4, "more than 32 levels"),
    (HCL, "# nothing\n", 1, "no job in this file"),
    (HCL, '{\n"Job":\n{"ID": "a",}}', 3, "syntax error"),
    (HCL, '{"Job": {"ID": "a",\n"ID": "b"}}', 2, "repeated"),
    (HCL, '{"Job": {"ID": "a",\n"TaskGroupz": [1]}}', 2, 'unknown attribute "TaskGroupz"'),
    (HCL, "[" * 100_000, 1, "more than 32 levels"),
]


@pytest.mark.parametrize(("old", "new", "line", "words"), MISTAKES, ids=[case[3] for case in MISTAKES])
def test_a_mistake_is_named_with_its_file_line_and_fix(old, new, line, words):
    with pytest.raises(ConfigError, match=rf"^/jobs/edge:{line}: .*{re.escape(words)}.*\Z"):
        read(HCL.replace(old, new, 1))


@pytest.mark.parametrize("written", ["'{}'", "{}", "e{}", "\u201c{}\u201d", '"a" "{}"'])
@pytest.mark.parametrize("token", ["3f9c2b7a-51d4-4e08-9b6f-c2a87d10e5b3", "hvs.CAESIJlWh3xQm-Zk_9PpTtRGh4KHGh2cy5"])
def test_a_mistake_does_not_quote_a_token_that_was_written_wrongly(written, token):
    with pytest.raises(ConfigError, match=r"^/jobs/edge:28: ") as raised:
        read(
            HCL.replace('{ MODE = "deep" }', f"{{ CONSUL_HTTP_TOKEN = {written.format(token)} }}").replace(
                "${MODE}", "a"
            )
        )
    assert not [part for part in token.split("-") if part in str(raised.value)]


def test_a_job_with_an_id_must_say_its_name():
    with pytest.raises(ConfigError, match=r'^/jobs/edge:3: .* "other" or "edge", as in Nomad; add name = '):
        read(HCL.replace("group", 'id = "other"\ngroup', 1))
    for lines in ('id = "other"\nname = "edge"', 'id = "edge"'):
        assert read(HCL.replace("group", f"{lines}\ngroup", 1)).entries[0].service.name == "edge-http"


def test_a_task_that_nomad_runs_has_templates_and_leaves_their_variables_to_its_allocations():
    text = """job "j" {
      task "t" {
        driver = "nomad"
        config = { job = "edge", task = "haproxy" }
        template {
          source      = "a.tmpl"
          destination = "/srv/${NOMAD_ALLOC_ID}/a"
          perms       = 600
          wait { min = "1s" }
        }
      }
    }"""
    [task] = read(text).tasks
    [template] = task.templates
    assert (task.config, template.destination) == (NomadConfig("edge", "haproxy"), "/srv/${NOMAD_ALLOC_ID}/a")
    assert (template.source, template.perms, template.wait) == ("/jobs/a.tmpl", 0o600, Wait(1, 4))
    with pytest.raises(ConfigError, match=r":5: Nomad registers the services of its own tasks"):
        read(text.replace("template {", "service {}\ntemplate {"))


def in_nomad(*lines):
    head = ['job "j" {', 'task "t" {', 'driver = "nomad"', 'config = { job = "edge", task = "haproxy" }', "template {"]
    return "\n".join([*head, *lines, "}", "}", "}"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("./local//a.conf", "local/a.conf"),
        ("../alloc/data/a", "../alloc/data/a"),
        ("${NOMAD_TASK_DIR}/a", "local/a"),
        ("${NOMAD_SECRETS_DIR}/${NOMAD_ALLOC_INDEX}", "secrets/${NOMAD_ALLOC_INDEX}"),
        ("${NOMAD_ALLOC_DIR}/a", "../alloc/a"),
    ],
)
def test_a_relative_destination_is_in_the_folder_of_a_task_that_nomad_runs(written, meant):
    job = read(in_nomad('data = "x"', f'destination = "{written}"'))
    [template] = job.tasks[0].templates
    assert (template.destination, template.in_task_folder, job.warnings) == (meant, True, ())


@pytest.mark.parametrize(
    ("written", "meant"), [("/local/a", "local/a"), ("/secrets/a", "secrets/a"), ("/alloc/a", "../alloc/a")]
)
def test_an_absolute_destination_stays_the_hosts_with_a_warning_if_it_looks_like_the_tasks(written, meant):
    job = read(in_nomad('data = "x"', f'destination = "{written}"'))
    [template], [warning] = job.tasks[0].templates, job.warnings
    assert template.destination == written and warning.startswith("/jobs/edge:6: ") and warning.endswith(f'"{meant}"')


def test_a_templates_text_may_be_in_a_key_or_in_a_variable():
    def template(source):
        return read(in_nomad(source, 'destination = "local/a"')).tasks[0].templates[0]

    assert template('source_key = "/lb/a.cfg"').source_key == "lb/a.cfg"
    for source in (
        'source_variable = { path = "lb/a", item = "b" }',
        'source_variable {\npath = "lb/a"\nitem = "b"\n}',
    ):
        assert template(source).source_variable == SourceVariable("lb/a", "b")


@pytest.mark.parametrize(
    ("source", "destination", "words"),
    [
        ('data = "x"', "../../a", "leaves the allocation's folders"),
        ('data = "x"', "local/../../../other/a", "leaves the allocation's folders"),
        ('data = "x"', "${NOMAD_ALLOC_DIR}/../../a", "leaves the allocation's folders"),
        ('data = "x"', "${NOMAD_META_folder}/a", "must be written out"),
        ("", "local/a", "exactly one"),
        ('source_key = "a/../b"', "local/a", "not the name of a key"),
        ('source_key = "lb/${NOMAD_META_key}"', "local/a", "cannot use an allocation's variables"),
        ('source_variable = { path = "a.cfg", item = "b" }', "local/a", "not the path of a variable"),
        ('source_variable = { path = "a" }', "local/a", 'no "item"'),
    ],
)
def test_a_mistake_in_the_template_of_a_task_that_nomad_runs(source, destination, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        read(in_nomad(source, f'destination = "{destination}"'))


def test_two_of_nomads_tasks_may_have_the_same_relative_destination_but_one_task_not_twice():
    text, unique = in_nomad('data = "x"', 'destination = "local/a"'), UniqueNames()
    unique.add(read(text))
    unique.add(read(text.replace('"j"', '"k"').replace("haproxy", "other")))
    with pytest.raises(ConfigError, match="duplicate destination local/a of default/edge/haproxy"):
        unique.add(read(text.replace('"j"', '"l"')))


def test_the_jobs_in_the_manual_are_valid():
    examples = re.findall(r"```hcl\n((?:job|variable) .*?)```", (ROOT / "docs/declared-jobs.md").read_text(), re.S)
    assert len(examples) == 4 and all(read(example).entries for example in examples)


def test_validate_lists_what_has_no_effect_and_exits_2_on_any_mistake(tmp_path):
    def validate(*args):
        argv = [sys.executable, "-m", "reconciler", "validate", *args]
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    good = write(tmp_path / "a.hcl", HCL)
    done = validate(good)
    assert done.returncode == 0 and "resources on line 29 has no effect" in done.stdout

    write(tmp_path / "b.hcl", HCL)
    write(tmp_path / "c.hcl", HCL.replace('"edge"', '"other"').replace("/etc", "/srv").replace(" }}", ""))
    done = validate("--json", "--jobs", tmp_path)
    duplicate, template = json.loads(done.stdout)["problems"]
    assert done.returncode == 2 and f'b.hcl:1: duplicate job "edge", first declared at {good}:1' in duplicate
    assert template.startswith(f"{tmp_path}/c.hcl:3")


def test_validate_lists_all_of_a_files_errors_and_none_that_only_follows_from_another(tmp_path):
    text = """variable "port" { type = number }
    job "shop" {
      group "app" {
        network {
          port "http" { static = var.port }
          port "admin" {}
        }
        service {
          port = "http"
          check { type = "tcp" }
          check { intervall = "1s" }
        }
        service {
          name = "shop_admin"
          port = "admin"
        }
        task "a" {
          driver = "docker"
          config { image = "shop" }
        }
        task "b" {
          driver = "systemd"
          config { unit = "*" }
          template {
            data        = local.text
            destination = "/srv/a"
            perms       = "rw"
          }
          template {
            data        = "a"
            destination = "local/a"
          }
        }
      }
    }"""
    argv = [sys.executable, "-m", "reconciler", "validate", "--json", write(tmp_path / "a.hcl", text)]
    problems = json.loads(subprocess.run(argv, capture_output=True, check=False).stdout)["problems"]
    assert [int(problem.split(":")[1]) for problem in problems] == [1, 6, 10, 10, 11, 14, 18, 23, 25, 27, 31], problems


def test_each_unknown_variable_is_listed_up_to_a_limit():
    def errors(count):
        with pytest.raises(ConfigError) as raised:
            read(HCL.replace('"café"', ", ".join(f'"${{v{number}}}"' for number in range(count))))
        return raised.value.messages

    assert len(errors(3)) == 3
    *listed, last = errors(5000)
    assert len(listed) == 100 and "may be more" in last
