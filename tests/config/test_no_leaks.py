"""No token or secret reaches an output, an endpoint, a state file or a child process, whatever the servers answer."""

import base64
import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from click import Context

from reconciler.cli.main import cli as commands
from tests.jobs.templates.declaring import declare, hup, template
from tests.support.policies import policy
from tests.support.proxy import Proxy, Response
from tests.support.sandbox.vault import Vault
from tests.support.wait import eventually

PASSWORD = "basic-auth-password"
PINS = ("pin4a7c90e1d2b3", "pin58f6c1a09e7d")  # A secret in Vault, before and after its rotation.
# Each fails on a secret, or on a name that is made from one.
MISUSES = [
    *("parseInt $pin", "parseJSON $pin", "parseYAML (print `[` $pin)", "sockaddr (print `{{` $pin)", "add 1 $pin"),
    *("lt 1 $pin", "index (sprig_list) $pin", "regexMatch (print `(` $pin) ``", "sprig_fail $pin", "$pin.Field"),
    *("mustEnv $pin", "executeTemplate $pin", "explodeMap (sprig_dict $pin 1 (print $pin `/a`) 2)", "secret `a` $pin"),
    *("key $pin", "key (print `a@` $pin)", "key (toUpper $pin)", "safeLs $pin", "file (print `/` $pin)"),
    *("nomadVar $pin", "secret (print `kv/` $pin)", "secret (print `denied/` $pin)"),
]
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


def arguments(entry, jobs, job):
    """For every command but `run` and `demo`, which have tests of their own below, and `copy-credentials`.

    That one asks no server, and would write in this machine's /etc. tests/install/setup runs it on a host of its own.
    """
    return {
        "plan": ["--json", "--scope", "cluster"],
        "doctor": ["--jobs", jobs],
        "explain": [entry, "--json"],
        "remove": [entry, "--yes"],
        "restore": [entry, "--dry-run"],
        "adopt": [job],
        "apply": [f"{jobs}.json", "--yes"],
        "policy": ["consul-node"],
        "setup": ["--dry-run"],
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


def declare_secrets(jobs, folder):
    """Only the files in `folder` may hold a secret. Every command writes down its arguments and its environment."""
    read = '{{ $pin := "" }}{{ with secret "kv/shop" }}{{ $pin = .Data.pin }}{{ end }}'
    record = ["sh", "-c", f'(env; echo "$0" "$@") >> {jobs.parent}/told.env']
    declare(
        jobs,
        "secrets",
        "command",
        {"running": record, "signal": record, "exec": record},
        hup(folder / "pin", data=read + "{{ $pin }}", validate=record),
        template(folder / "refused", data=read + "{{ $pin }}", validate=["sh", "-c", 'cat "$0"; false']),
        *(template(folder / str(n), data=f"{read}{{{{ {misuse} }}}}") for n, misuse in enumerate(MISUSES)),
    )


def echoes(status):
    """A proxy's error page that shows the request."""
    return lambda request, forward: Response(status, json.dumps(request.headers).encode(), {"Location": "/x"})


def healthy(box, proxies, tokens):
    pass


def every_answer_echoes_the_request(box, proxies, tokens):
    for proxy in proxies:
        proxy.on("", echoes(500))


def only_later_answers_echo_it(box, proxies, tokens):
    consul, nomad, vault = proxies
    vault.on("^GET /v1/kv/pin", echoes(500))
    consul.on("^PUT |/v1/acl/token", echoes(403))
    consul.on("/v1/catalog/services", echoes(200))
    nomad.on("^POST |/v1/acl/|/v1/agent/|/v1/node/", echoes(301))


def revoked(box, proxies, tokens):
    box.consul.revoke(tokens[0])
    box.nomad.revoke(tokens[1])
    proxies[2].agent.revoke(tokens[2])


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


@pytest.fixture(scope="module")
def vault(job_host):
    return Vault(job_host.box)


def leaks(secrets, texts):
    lowered = {where: text.lower() for where, text in texts.items()}
    return [(where, secret[:4]) for where, text in lowered.items() for secret in secrets if secret[:24].lower() in text]


def test_the_list_has_every_command():
    assert {*arguments("", "", ""), "run", "demo", "copy-credentials"} == set(commands.list_commands(Context(commands)))


@pytest.mark.parametrize("failure", FAILURES)
def test_no_command_shows_a_token_or_a_secret(job_host, vault, new_cli, tmp_path, tmp_path_factory, failure):
    box, jobs = job_host.box, tmp_path / "jobs"
    jobs.mkdir(0o755)
    (jobs / "edge.hcl").write_text(JOB.replace("FOLDER", str(tmp_path)))
    (tmp_path / "jobs.json").write_text(json.dumps({"Job": job_host.job}))
    declare_secrets(jobs, destinations := tmp_path_factory.mktemp("destinations"))
    vault.api.put("/v1/kv/shop", {"pin": PINS[0]})
    tokens = (
        box.consul.create_token(policy("consul-node", "consul-templates")),
        box.nomad.create_token(policy("nomad-read", "nomad-doctor")),
        vault.create_token('path "kv/*" { capabilities = ["read"] }'),
    )
    secrets = [tokens[0].secret, tokens[1].secret, PASSWORD, base64.b64encode(f"user:{PASSWORD}".encode()).decode()]
    secrets += [tokens[2], *PINS]
    # Operators do put tokens in a service's Meta, and the journal keeps the registration.
    entry = job_host.stale(Meta={"token": tokens[0].secret})

    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(agent)) for agent in (box.host.consul, box.host.nomad, vault)]
        env = {"CONSUL_HTTP_ADDR": proxies[0].url, "NOMAD_ADDR": proxies[1].url, "CONSUL_HTTP_AUTH": f"user:{PASSWORD}"}
        env |= {"CONSUL_HTTP_TOKEN": secrets[0], "NOMAD_TOKEN": secrets[1], "CONSUL_RECONCILER_LOG_LEVEL": "debug"}
        env["PATH"] = f"{box.nomad.binary.parent}:{os.environ['PATH']}"
        cli = new_cli(box, env=env | {"VAULT_ADDR": proxies[2].url, "VAULT_TOKEN": tokens[2]})
        failure(box, proxies, tokens)

        results = {name: cli(name, *args) for name, args in arguments(entry, jobs, job_host.job["ID"]).items()}
        vault.api.put("/v1/kv/shop", {"pin": PINS[1]})
        results["dry run"] = cli("render", "--jobs", jobs, "--dry-run")
        texts = {name: result.stdout + result.stderr for name, result in results.items()}
        assert {name for name, result in results.items() if result.code == 2} == set(), texts

        daemon = cli.daemon("--jobs", jobs, "--restore-eligibility", "--log-format", "json", wait=False)
        eventually(lambda: daemon.metric("last_attempt_timestamp_seconds"), "the first pass")
        if failure in (healthy, only_later_answers_echo_it):
            eventually(lambda: daemon.metric("templates", state="failing") > len(MISUSES), "every misuse to fail")
            eventually(lambda: (destinations / "pin").read_text() == PINS[1], "the new secret")
        texts |= {path: daemon.get(path)[1] for path in ("/", "/health", "/metrics", "/v1/status")}
        texts["argv"] = Path(f"/proc/{daemon.pid}/cmdline").read_text()
        daemon.send(signal.SIGHUP)
        eventually(lambda: "configuration reloaded" in daemon.log)
        assert daemon.stop() == 0
        urls = "".join(request.target for proxy in proxies for request in proxy.requests)

    files = [path for folder in (cli.folder, tmp_path) for path in folder.rglob("*") if path.is_file()]
    texts |= {str(path): path.read_bytes().decode("latin-1") for path in files}
    texts["check outputs"] = json.dumps(box.host.consul.api.get("/v1/agent/checks"))
    assert leaks(secrets, texts) == []
    assert leaks(secrets[: -len(PINS)], {"urls": urls}) == []  # The misuses do ask for names made from a secret.

    # The search had something to find.
    if failure is not unreachable:
        assert " debug request " in texts["sync"] or failure is garbled
        assert all(any(s in str(r.headers) for p in proxies for r in p.requests) for s in (secrets[0], secrets[3]))
    if failure is only_later_answers_echo_it:
        assert all("[redacted]" in texts[where] for where in ("remove", "history", "/v1/status"))
        assert all("PATH=" in texts[str(tmp_path / name)] for name in ("child.env", "told.env"))
        assert "differs" in texts["dry run"] and "key [redacted] does not exist" in texts["render"]


@pytest.mark.full
def test_the_demo_shows_no_token_of_the_operators(job_host, new_cli):
    cli = new_cli(job_host.box)
    result = cli("demo", env={"HOME": Path.home(), "CONSUL_RECONCILER_LOG_LEVEL": "debug"}, timeout=280)
    secrets = [cli.env["CONSUL_HTTP_TOKEN"], cli.env["NOMAD_TOKEN"]]
    assert result.code == 0 and leaks(secrets, {"demo": result.stdout + result.stderr}) == []
