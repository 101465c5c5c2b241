"""`adopt`, on jobs that real Nomad stores."""

import base64
import os
import shlex
import subprocess
from pathlib import Path
from uuid import uuid4

import pytest

from reconciler.jobs.files.folder import read_paths
from reconciler.jobs.files.host_node import host_node
from reconciler.model.jobs.declared_task import NomadConfig
from tests.jobs.declared.declared_host import write
from tests.jobs.templates.declaring import tokens
from tests.support.sandbox.jobs import group, job, task

TEXT = 'listen [[ env "NOMAD_PORT_http" ]]; # ${host} %{x} "é"\r\n\tend'
KNOWN_AND_NOT = "".join(
    f'{{{{ env "{name}" }}}}' for name in ("SET", "HOME", "NOMAD_TOKEN", "NOMAD_ALLOC_IP_http", "NOMAD_DC", "meta.a")
)


def block(destination="local/app.conf", text="plain", **fields):
    return {"DestPath": destination, "EmbeddedTmpl": text, "ChangeMode": "signal", "ChangeSignal": "SIGHUP"} | fields


def group_with(*blocks, name="app", **fields):
    return group(name, tasks=[task(Templates=list(blocks), **fields)], count=0)


@pytest.fixture
def cli(cluster, new_cli):
    return new_cli(cluster, env=tokens(cluster))


@pytest.fixture
def stored(cluster):
    """`stored(*groups)` returns the ID of a job with no allocation. The ID is unfit for a path or a shell."""
    jobs = []

    def store(*groups, name=None, **fields):
        jobs.append(job(name or f"a'$b{uuid4().hex[:8]}.json", *groups, **fields))
        cluster.nomad.submit(jobs[-1])
        return jobs[-1]["ID"]

    yield store
    for each in jobs:
        cluster.nomad.stop_job(each, purge=True)


@pytest.fixture
def namespace(cluster):
    """Nomad deletes none that has had an allocation until that has ended, so it stays, empty."""
    cluster.nomad.api.put("/v1/namespace", {"Name": (name := f"team-{uuid4().hex[:4]}")})
    return name


def paste(cluster, command):
    consul, nomad = cluster.consul, cluster.nomad
    env = cluster.environment() | {"CONSUL_HTTP_TOKEN": consul.api.token, "NOMAD_TOKEN": nomad.api.token}
    env["PATH"] = os.pathsep.join(str(agents.binary.parent) for agents in (consul, nomad))
    subprocess.run(["/bin/sh", "-c", command], env=env, check=True, capture_output=True, timeout=60)


def declared(folder):
    snapshot = read_paths([folder], host_node())
    assert not snapshot.errors
    return snapshot.tasks


def commands(result):
    steps = result.stdout.partition("What is left to do")[2]
    return [line.strip() for line in steps.splitlines() if line.startswith(" " * 5)]


def test_the_declared_job_copies_no_setting_that_could_go_stale(cli, stored, tmp_path):
    settings = {"Perms": "0640", "Uid": 0, "Gid": 7, "Splay": 10**9, "LeftDelim": "[[", "RightDelim": "]]"}
    settings |= {"Wait": {"Min": 2 * 10**9, "Max": 3 * 10**9}, "ErrMissingKey": True}
    first = group_with(block("/local/app.conf", TEXT, **settings), block("${NOMAD_SECRETS_DIR}/app.conf"))
    name = stored(first, group_with(block("${NOMAD_ALLOC_DIR}/${NOMAD_ALLOC_INDEX}"), name="other"))
    done = cli("adopt", name, "--write", "--jobs", tmp_path / "jobs", "--json")
    assert (done.code, done.json["warnings"]) == (0, [])

    app, other = declared(tmp_path / "jobs")
    assert (app.config, other.config.group) == (NomadConfig(name, "server", group="app"), "other")
    templates = [*app.templates, *other.templates]
    assert [t.destination for t in templates] == ["local/app.conf", "secrets/app.conf", "../alloc/${NOMAD_ALLOC_INDEX}"]
    assert len({t.source_key for t in templates}) == 3
    assert not any(t.given - {"destination", "source_key", "left_delimiter", "right_delimiter"} for t in templates)
    source = Path(done.json["templates"][0]["file"])
    assert (source.read_bytes(), source.stat().st_mode & 0o777) == (TEXT.encode(), 0o600)


@pytest.mark.parametrize("flags", [[], ["--no-consul"]], ids=["key", "variable"])
def test_the_commands_that_it_prints_can_be_pasted(cluster, cli, stored, tmp_path, flags):
    folder = tmp_path / "the jobs"
    name = stored(group_with(block(text=TEXT)), name=f"-a'$(b){uuid4().hex[:8]}")
    printed = cli("adopt", "--jobs", folder, "--signal", "sigusr2", *flags, "--", name)
    assert printed.code == 0 and "listen [[ env" in printed.stdout and not folder.exists()
    for part in printed.stdout.split("What is left to do"):
        assert "validate = [" in part and "the text reaches every client" in part
    again, _, put = commands(printed)
    assert commands(cli(*shlex.split(again)[1:], env={"NOMAD_NAMESPACE": "other"}))[-1] == put
    [template] = declared(folder)[0].templates
    assert (template.change_signal, template.validate) == ("SIGUSR2", ())

    paste(cluster, put)
    if flags:
        api, path = cluster.nomad.api, f"/v1/var/{template.source_variable.path}"
        published = api.get(path)["Items"][template.source_variable.item]
    else:
        api, path = cluster.consul.api, f"/v1/kv/{template.source_key}"
        published = base64.b64decode(api.get(path)[0]["Value"]).decode()
    assert published == TEXT

    # A second person starts from the first one's edit.
    Path(shlex.split(put)[-1].partition("@")[2]).write_text("edited")
    paste(cluster, put)
    admin = {"CONSUL_HTTP_TOKEN": cluster.consul.api.token, "NOMAD_TOKEN": cluster.nomad.api.token}
    second = cli("adopt", "--json", *flags, "--", name, env=admin)
    api.delete(path)
    assert second.json["templates"][0]["text"] == "edited" and "an edit has been published" in second.stderr


@pytest.mark.parametrize("source", ["variable", *(pytest.param(s, marks=pytest.mark.full) for s in ("key", "file"))])
def test_what_it_writes_for_a_job_with_odd_names_renders_what_nomad_rendered(
    cluster, cli, stored, namespace, tmp_path, source
):
    who = '{{ env "NOMAD_GROUP_NAME" }} {{ env "NOMAD_TASK_NAME" }}'
    blocks = [
        block("local/a/app.conf", f"a {who}"),
        block("/local/b/app.conf", f"b {who} ${{x}} $${{y}} %{{z}}\r\n"),
        block("${NOMAD_SECRETS_DIR}/.app_conf", f"\ufeff{who}", Perms="600"),
        block("local/${node.datacenter} é%{.conf", '${ env "NOMAD_JOB_ID" } {{ x }}', LeftDelim="${", RightDelim="}"),
    ]
    groups = [
        group(name, tasks=[task('the "task"', command=["/bin/sleep", "600"], Templates=some)], ports=())
        for name, some in (("front/é", blocks), ("front/è\u00a0", blocks[:1]))
    ]
    name = stored(*groups, name=f"{'long.' * 20}{uuid4().hex[:8]}", Namespace=namespace)
    cluster.nomad.wait_for({"ID": name, "Namespace": namespace}, "running", 2)

    admin = {"CONSUL_HTTP_TOKEN": cluster.consul.api.token, "NOMAD_TOKEN": cluster.nomad.api.token}
    done = cli("adopt", name, "--namespace", namespace, "--source", source, "--write", "--jobs", tmp_path, env=admin)
    assert (done.code, done.stderr) == (0, "")
    assert cli("validate", "--jobs", tmp_path).code == 0
    for put in commands(done)[1:]:
        paste(cluster, put)
    rendered = cli("render", "--jobs", tmp_path, "--dry-run", "--json", env=admin)
    assert [template["outcome"] for template in rendered.json["templates"]] == ["unchanged"] * 5, rendered


def test_no_two_templates_share_a_key_whatever_their_order(cli, stored, namespace):
    blocks, web = [block("local/a/app.conf"), block("local/b/app.conf")], f"web{uuid4().hex[:8]}"

    def keys(name, blocks, namespace="default"):
        stored(group_with(*blocks), name=name, Namespace=namespace)
        templates = cli("adopt", name, "--namespace", namespace, "--json").json["templates"]
        return {template["destination"]: template["put"][3] for template in templates}

    jobs = [keys(f"{web}{mark}{namespace}", blocks) for mark in "._"] + [keys(web, blocks, namespace)]
    assert len({key for each in jobs for key in each.values()}) == 6
    assert keys(web, blocks[::-1], namespace) == jobs[-1]


def test_it_replaces_no_file_and_declares_nothing_twice(cli, stored, tmp_path):
    adopt = ["adopt", stored(group_with(block())), "--write", "--jobs", tmp_path, "--source", "file", "--json"]
    source, job_file = map(Path, cli(*adopt).json["written"])
    assert declared(tmp_path)[0].templates[0].source == str(source)
    assert cli(*adopt).json["written"] == []

    job_file = job_file.rename(tmp_path / "renamed.hcl")
    write(source, "edited")
    refused = cli(*adopt)
    assert refused.code == 1 and f"{source} exists with another text" in refused.stderr
    assert source.read_text() == "edited"

    source.unlink()
    source.parent.rmdir()
    write(source.parent, "")
    job_file.rename(hidden := tmp_path / ".hidden")
    assert f"{source.parent} is in the way" in cli(*adopt).stderr
    hidden.rename(job_file)
    source.parent.unlink()
    refused = cli(*adopt)
    assert refused.code == 1 and "duplicate job" in refused.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [job_file]


def test_it_says_what_is_left_to_nomad_and_what_would_undo_an_edit(cli, stored):
    script = {"ChangeMode": "script", "ChangeSignal": "", "ChangeScript": {"Command": "/bin/true"}}
    env = {"Envvars": True, "ChangeMode": "noop", "ChangeSignal": ""}
    left = {
        "sets the task's environment": block("local/1", **env),
        "its text is not in the job": block("local/2", "", SourcePath="local/2.tmpl"),
        "only Nomad can run its change_script": block("local/3", **script),
        "cannot use the function file": block("local/4", '{{ file "/etc/hosts" }}'),
        "would undo it": block("local/6", ChangeMode="restart", ChangeSignal=""),
        "plugin is not supported": block("local/5", '{{ plugin "a" }}'),
    }
    mounted = {"Driver": "docker", "Config": {"image": "none", "volumes": ["local/app.conf:/etc/app.conf:ro"]}}
    groups = {
        "reads": group_with(block(text='{{ key "a" }}'), name="reads"),
        "beside": group_with(block(), block("local/env", '{{ key "a" }}', **env), name="beside"),
        "restarts": group_with(block(ChangeMode="restart", ChangeSignal=""), name="restarts"),
        "mounted": group_with(block(), name="mounted", **mounted),
        "once": group_with(block(text='{{ key "a" }}', Once=True), name="once"),
        "static": group_with(block(text='file key {{ env "file" }}'), name="static", Env={"file": "a"}),
        "vault": group_with(block(text='{{ secret "kv/a" }}', Once=True), name="vault"),
        "unknown": group_with(block(text=KNOWN_AND_NOT), name="unknown", Env={"SET": "1"}, Config={"volumes": 1}),
    }
    init = task("init", Templates=[block("../alloc/app.conf")], Lifecycle={"Hook": "prestart"})
    others = [
        group("init", tasks=[init, task()], count=0),
        group_with(block(), block("/local/app.conf"), name="twice"),
        group_with(block(), name="e\u0301"),  # HCL would compose it.
    ]
    undone = group_with(*left.values(), RestartPolicy={"RenderTemplates": True})
    done = cli("adopt", stored(undone, *groups.values(), *others), "--json")
    assert [template["task"] for template in done.json["templates"]] == [f"{name}/server" for name in groups]
    expected = [
        *(("app", words) for words in left),
        ("reads", "add once = true"),
        ("beside", "block for local/env reads data"),
        ("beside", "local/env is left to Nomad"),
        ("restarts", "each edit restarts the task"),
        ("mounted", "mounts this one file"),
        ("vault", "reads Vault with the task's token"),
        ("unknown", "env will fail for HOME"),
        ("unknown", "env will fail for NOMAD_TOKEN"),
        ("init", "init: ../alloc/app.conf is left to Nomad: a prestart task"),
        *[("twice", "another block of the task writes the same file")] * 2,
        ("e\u0301", "cannot spell"),
    ]
    for warning, (name, words) in zip(done.json["warnings"], expected, strict=True):
        label = "init:" if name == "init" else f"{name}/"  # Its task's name is unique, so no group is named.
        assert warning.startswith(label) and words in warning and warning in done.stderr


def test_a_job_that_cannot_be_adopted_is_an_error_with_its_fix(cluster, cli, stored):
    name = stored(group_with())
    denied = {"NOMAD_TOKEN": cluster.nomad.create_token('node { policy = "read" }').secret}
    for done, code, words in [
        (cli("adopt", name), 1, "has no template"),
        (cli("adopt", name, "--namespace", "other"), 1, 'has no job "' + name + '" in the namespace "other"'),
        (cli("adopt", name, env=denied), 1, '"read-job"'),
        (cli("adopt", name, "--write"), 2, "add --jobs"),
        (cli("adopt", name, "--signal", "HUP"), 2, "write it as SIGHUP"),
    ]:
        assert (done.code, done.stdout) == (code, "") and words in done.stderr
