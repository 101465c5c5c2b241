"""The `render` command, the change modes, and what a token may not read."""

import os
import stat

import pytest

from tests.jobs.templates.declaring import HostTask, block, hup, template, text_of
from tests.support.needs import needs
from tests.support.policies import each_rule, without
from tests.support.proxy import Proxy, respond, rewrite


@pytest.fixture
def render(cli, task):
    return lambda *flags, **options: cli("render", "--no-nomad", "--jobs", task.jobs, *flags, **options)


def errors(result):
    return {row["destination"].rpartition("/")[2]: row["error"] for row in result.json["templates"]}


def test_a_dry_run_shows_the_difference_and_render_makes_it_once(render, task, keys, tmp_path):
    out = tmp_path / "out"
    out.write_text("kept\nold\n")
    keys.put("k", "new")
    task.declare(hup(out, data=f"kept\n{keys.read('k')}\n"))

    dry = render("--dry-run")
    assert dry.code == 3 and " kept\n-old\n+new\n" in dry.stdout
    assert (text_of(out), task.told) == ("kept\nold\n", [])

    done = render()
    assert done.code == 0 and "written" in done.stdout and "new" not in done.stdout + done.stderr
    assert render("--json").json["templates"][0]["outcome"] == "unchanged"
    assert (text_of(out), task.told) == ("kept\nnew\n", ["SIGHUP"])


def test_only_a_dry_run_shows_what_validate_printed(render, task, tmp_path):
    task.declare(hup(tmp_path / "out", data='{{ toUpper "secret" }}', validate=["sh", "-c", 'cat "$0"; false']))
    real, dry = render(), render("--dry-run")
    assert (real.code, dry.code) == (1, 1)
    assert "SECRET" not in real.stdout + real.stderr and "  SECRET" in dry.stderr
    assert "render --dry-run" in real.stderr and "render --dry-run" not in dry.stderr
    assert not list(tmp_path.glob("*out*")) and task.told == []


def test_a_file_never_has_a_wider_mode_or_another_owner_than_asked(render, task, tmp_path):
    needs("root")
    out, kept, seen = tmp_path / "out", tmp_path / "kept", tmp_path / "seen"
    for file in (out, kept):
        file.write_text("old")
        file.chmod(0o666)
    os.chown(kept, 7, 8)
    validate = ["sh", "-c", f'stat -c "%a %u %g" "$0" > {seen}; cat {out} >> {seen}']
    task.declare(template(out, data="new", perms="0640", uid=12, gid=34, validate=validate), template(kept, data="new"))
    assert render().code == 0
    assert seen.read_text() == "640 12 34\nold"
    modes = [(stat.S_IMODE(s.st_mode), s.st_uid, s.st_gid) for s in (out.stat(), kept.stat())]
    assert modes == [(0o640, 12, 34), (0o644, 7, 8)]


def test_each_change_mode_acts_once_and_a_restart_stands_for_the_rest(render, task, tmp_path):
    def script(owner, name, ending="", **more):
        arguments = ["-c", f"echo script >> {tmp_path / owner}.log{ending}"]
        fields = {"change_mode": "script", "change_script": {"command": "sh", "args": arguments, **more}}
        return template(tmp_path / f"{owner}-{name}", data="x", **fields)

    restarted, stopped, failing = (HostTask(tmp_path, name) for name in ("restarted", "stopped", "failing"))
    task.declare(
        *(hup(tmp_path / name, data="x") for name in "ab"),
        hup(tmp_path / "c", data="x", change_signal="SIGUSR1"),
        *(script("edge", name) for name in "de"),
        template(tmp_path / "f", data="x"),
    )
    restarted.declare(hup(tmp_path / "g", data="x"), template(tmp_path / "h", data="x", change_mode="restart"))
    stopped.declare(template(tmp_path / "i", data="x", change_mode="restart"))
    stopped.stopped.touch()
    failing.declare(script("failing", "j", "; false", fail_on_error=True))

    assert render().code == 0
    assert sorted(task.told) == ["SIGHUP", "SIGUSR1", "script"]
    assert (restarted.told, stopped.told, failing.told) == (["restart"], [], ["script", "restart"])


def test_a_signal_that_failed_is_sent_by_the_next_run(render, task, tmp_path):
    task.declare(hup(tmp_path / "out", data="x"))
    task.deaf.touch()
    failed = render()
    assert failed.code == 1 and "was not told" in failed.stderr
    task.deaf.unlink()
    assert render().code == 0 and task.told == ["SIGHUP"]


def test_env_is_the_tasks_and_never_holds_a_token(render, task, tmp_path):
    text = '{{ env "NOMAD_JOB_NAME" }} {{ env "COLOUR" }} {{ env "node.unique.name" }} [{{ env "CONSUL_HTTP_TOKEN" }}]'
    task.declare(block("env", COLOUR="red"), template(tmp_path / "out", data=text))
    assert render().code == 0 and text_of(tmp_path / "out") == "edge red host1 []"


def test_env_true_is_refused_with_the_reason(render, task, tmp_path):
    task.declare(template(tmp_path / "out", data="A=b", env=True))
    result = render()
    assert result.code == 2 and "no task is started here" in result.stderr and not (tmp_path / "out").exists()


def test_validate_reports_a_templates_syntax_with_its_place(cli, task, tmp_path):
    (tmp_path / "source").write_text('ok\n{{ pkiCert "a" }}')
    task.declare(template(tmp_path / "out", source=tmp_path / "source"))
    result = cli("validate", "--jobs", task.jobs)
    assert result.code == 2 and f"{tmp_path}/source:2:4: the function pkiCert" in result.stdout + result.stderr


def test_with_neither_agent_only_the_templates_that_need_one_fail(render, task, tmp_path):
    texts = {"plain": "x", "consul": '{{ keyExists "a" }}', "nomad": '{{ nomadService "a" }}'}
    task.declare(*(template(tmp_path / name, data=text) for name, text in texts.items()))
    result = render("--no-consul", "--json")
    assert result.code == 1 and text_of(tmp_path / "plain") == "x"
    assert "--no-consul" in errors(result)["consul"] and "--no-nomad" in errors(result)["nomad"]


DENIED = {
    "key": '{{ key "a" }}',
    "keyExists": '{{ keyExists "a" }}',
    "keyOrDefault": '{{ keyOrDefault "a" "b" }}',
    "ls": '{{ ls "a" }}',
    "tree": '{{ tree "/" }}',
    "service": '{{ service "consul" }}',
    "services": "{{ services }}",
    "node": "{{ node }}",
    "nodes": "{{ nodes }}",
}


def test_what_the_token_may_not_read_is_an_error_and_never_empty(consul_only, render, task, tmp_path):
    task.declare(*(template(tmp_path / "out" / name, data=text) for name, text in DENIED.items()))
    token = consul_only.consul.create_token('agent_prefix "" { policy = "read" }')
    result = render("--json", env={"CONSUL_HTTP_TOKEN": token.secret})
    assert result.code == 1 and not (tmp_path / "out").exists()
    assert {name for name, error in errors(result).items() if "add to its policy" in error} == DENIED.keys()


def test_sidecars_that_the_token_may_not_read_are_an_error_and_never_empty(consul_only, render, task, tmp_path):
    agent, out = consul_only.host.consul, tmp_path / "out"
    sidecar = {"Kind": "connect-proxy", "Port": 1, "Proxy": {"DestinationServiceName": "meshed"}}
    agent.register("meshed-sidecar-proxy", "meshed-sidecar-proxy", **sidecar)
    task.declare(template(out, data='{{ len (connect "meshed|any") }}'))
    assert render().code == 0 and text_of(out) == "1"
    rules = " ".join(
        f'{what} {{ policy = "read" }}' for what in ('agent_prefix ""', 'node_prefix ""', 'service "meshed"')
    )
    result = render(env={"CONSUL_HTTP_TOKEN": consul_only.consul.create_token(rules).secret})
    assert text_of(out) == "1" and result.code == 1 and "add to its policy" in result.stderr


def test_a_filtered_list_and_a_proxys_404_are_errors(consul_only, render, task, tmp_path):
    """The header is Consul 1.11's, so a proxy stands in for it."""
    task.declare(*(template(tmp_path / "out" / name, data=DENIED[name]) for name in ("service", "keyExists")))
    with Proxy(consul_only.host.consul) as proxy:
        proxy.on("/v1/health/service/", rewrite(headers={"X-Consul-Results-Filtered-By-ACLs": "true"}))
        proxy.on("/v1/kv/", respond(404))
        result = render("--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert "may not read all of it" in errors(result)["service"] and "404" in errors(result)["keyExists"]
    assert not (tmp_path / "out").exists()


@each_rule("consul-templates")
def test_each_consul_rule_is_needed(consul_only, render, task, tmp_path, rule):
    task.declare(template(tmp_path / "out", data=DENIED["tree"]))
    token = consul_only.consul.create_token(without(rule, "consul-node", "consul-templates"))
    result = render(env={"CONSUL_HTTP_TOKEN": token.secret})
    assert result.code == 1 and rule in result.stderr
