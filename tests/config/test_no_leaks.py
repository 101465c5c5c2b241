"""No token reaches an output, an endpoint, a state file or a child process, whatever the agents answer."""

import base64
import json
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from click import Context

from reconciler.cli.main import cli as commands
from tests.support.policies import policy
from tests.support.proxy import Proxy, Response
from tests.support.wait import eventually

PASSWORD = "basic-auth-password"
JOB = """
job "edge" {
  group "lb" {
    service {
      name = "edge"
      check {
        type     = "script"
        task     = "t"
        command  = "env"
        interval = "1s"
        timeout  = "1s"
      }
    }
    task "t" {
      driver = "command"
      config {
        running = ["sh", "-c", "env >> FOLDER/child.env"]
        exec    = ["env"]
      }
      template {
        destination = "FOLDER/rendered"
        change_mode = "noop"
        data        = "{{ env `CONSUL_HTTP_TOKEN` }}{{ env `NOMAD_TOKEN` }}{{ range services }}{{ .Name }}{{ end }}"
      }
    }
  }
}
"""


def arguments(entry, jobs):
    """For every command but `run` and `demo`, which have tests of their own below."""
    return {
        "plan": ["--json", "--scope", "cluster"],
        "doctor": ["--jobs", jobs],
        "explain": [entry, "--json"],
        "remove": [entry, "--yes"],
        "sync": ["--jobs", jobs],
        "startup": ["--deadline", "10s"],
        "shutdown": [],
        "drain": [],  # Refused: the token only reads.
        "validate": ["--jobs", jobs],
        "render": ["--jobs", jobs],
        "identities": ["--jobs", jobs],
        "install-units": ["--dry-run"],
        "history": ["--json"],
    }


def echoes(status):
    """A proxy's error page that shows the request."""
    return lambda request, forward: Response(status, json.dumps(request.headers).encode(), {"Location": "/x"})


def healthy(box, proxies, tokens):
    pass


def every_answer_echoes_the_request(box, proxies, tokens):
    for proxy in proxies:
        proxy.on("", echoes(500))


def only_later_answers_echo_it(box, proxies, tokens):
    consul, nomad = proxies
    consul.on("^PUT |/v1/acl/token", echoes(403))
    consul.on("/v1/catalog/services", echoes(200))
    nomad.on("^POST |/v1/acl/|/v1/agent/|/v1/node/", echoes(301))


def revoked(box, proxies, tokens):
    box.consul.revoke(tokens[0])
    box.nomad.revoke(tokens[1])


def unreachable(box, proxies, tokens):
    for proxy in proxies:
        proxy.close()


def garbled(box, proxies, tokens):
    """Not HTTP at all: the client library quotes what it cannot parse."""

    def rule(request, forward):
        return Response(200, headers={f"bad header {json.dumps(request.headers)}\r\n\0": ""})

    for proxy in proxies:
        proxy.on("", rule)


FAILURES = [
    only_later_answers_echo_it,
    *(
        pytest.param(failure, marks=pytest.mark.full)
        for failure in (healthy, every_answer_echoes_the_request, revoked, unreachable, garbled)
    ),
]


@pytest.fixture(scope="module")
def job_host(new_job_host):
    return new_job_host()


def leaks(secrets, texts):
    return [(where, secret[:4]) for where, text in texts.items() for secret in secrets if secret[:24] in text]


def test_the_list_has_every_command():
    assert {*arguments("", ""), "run", "demo"} == set(commands.list_commands(Context(commands)))


@pytest.mark.parametrize("failure", FAILURES)
def test_no_command_shows_a_token(job_host, new_cli, tmp_path, failure):
    box, jobs = job_host.box, tmp_path / "jobs"
    jobs.mkdir(0o755)
    (jobs / "edge.hcl").write_text(JOB.replace("FOLDER", str(tmp_path)))
    tokens = (
        box.consul.create_token(policy("consul-node")),
        box.nomad.create_token(policy("nomad-read", "nomad-doctor")),
    )
    secrets = [*(token.secret for token in tokens), PASSWORD, base64.b64encode(f"user:{PASSWORD}".encode()).decode()]
    # Operators do put tokens in a service's Meta, and the journal keeps the registration.
    entry = job_host.stale(Meta={"token": tokens[0].secret})

    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(agent)) for agent in (box.host.consul, box.host.nomad)]
        env = {"CONSUL_HTTP_ADDR": proxies[0].url, "NOMAD_ADDR": proxies[1].url, "CONSUL_HTTP_AUTH": f"user:{PASSWORD}"}
        env |= {"CONSUL_HTTP_TOKEN": secrets[0], "NOMAD_TOKEN": secrets[1], "CONSUL_RECONCILER_LOG_LEVEL": "debug"}
        cli = new_cli(box, env=env)
        failure(box, proxies, tokens)

        results = {name: cli(name, *args) for name, args in arguments(entry, jobs).items()}
        texts = {name: result.stdout + result.stderr for name, result in results.items()}
        assert {name for name, result in results.items() if result.code == 2} == set(), texts

        daemon = cli.daemon("--jobs", jobs, "--restore-eligibility", "--log-format", "json", wait=False)
        eventually(lambda: daemon.metric("last_attempt_timestamp_seconds"), "the first pass")
        texts |= {path: daemon.get(path)[1] for path in ("/", "/health", "/metrics", "/v1/status")}
        texts["argv"] = Path(f"/proc/{daemon.pid}/cmdline").read_text()
        daemon.send(signal.SIGHUP)
        eventually(lambda: "configuration reloaded" in daemon.log)
        assert daemon.stop() == 0
        texts["urls"] = "".join(request.target for proxy in proxies for request in proxy.requests)

    files = [path for folder in (cli.folder, tmp_path) for path in folder.rglob("*") if path.is_file()]
    texts |= {str(path): path.read_bytes().decode("latin-1") for path in files}
    texts["check outputs"] = json.dumps(box.host.consul.api.get("/v1/agent/checks"))
    assert leaks(secrets, texts) == []

    # The search had something to find.
    if failure is not unreachable:
        assert " debug request " in texts["sync"] or failure is garbled
        assert all(any(s in str(r.headers) for p in proxies for r in p.requests) for s in (secrets[0], secrets[3]))
    if failure is only_later_answers_echo_it:
        assert all("[redacted]" in texts[where] for where in ("remove", "history", "/v1/status"))
        assert "PATH=" in texts[str(tmp_path / "child.env")]


@pytest.mark.full
def test_the_demo_shows_no_token_of_the_operators(job_host, new_cli):
    cli = new_cli(job_host.box)
    result = cli("demo", env={"HOME": Path.home(), "CONSUL_RECONCILER_LOG_LEVEL": "debug"}, timeout=280)
    secrets = [cli.env["CONSUL_HTTP_TOKEN"], cli.env["NOMAD_TOKEN"]]
    assert result.code == 0 and leaks(secrets, {"demo": result.stdout + result.stderr}) == []
