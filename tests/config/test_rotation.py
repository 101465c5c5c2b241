"""Tokens, certificates and the configuration change under a running daemon."""

import json
import shutil
import signal
from dataclasses import astuple

import pytest

from reconciler.sandbox.api import ApiError
from tests.support.certificates import make_tls
from tests.support.policies import policy
from tests.support.wait import consistently, eventually


@pytest.fixture(scope="module")
def job_host(new_job_host, tmp_path_factory):
    return new_job_host(tls=make_tls(tmp_path_factory.mktemp("tls")))


def stale(job_host, daemon):
    """The daemon is frozen meanwhile, or it would take the entry half-made."""
    daemon.send(signal.SIGSTOP)
    try:
        return job_host.stale()
    finally:
        daemon.send(signal.SIGCONT)


def goes(job_host, daemon):
    entry = stale(job_host, daemon)
    eventually(lambda: entry not in job_host.catalog(), "the stale entry to go")
    eventually(lambda: any("deregistered" in line and entry in line for line in daemon.log.splitlines()), "its log")


def health(daemon):
    return json.loads(daemon.health()[1])


class Files:
    """The daemon's own copies of its tokens and certificates."""

    def __init__(self, box, folder):
        self.box, self.folder = box, folder
        self.consul, self.nomad = folder / "consul.token", folder / "nomad.token"
        self.env = {"CONSUL_HTTP_TOKEN_FILE": self.consul, "NOMAD_TOKEN_FILE": self.nomad}
        self.env |= {"CONSUL_HTTP_TOKEN": None, "NOMAD_TOKEN": None}
        names = {"CACERT": "ca.pem", "CLIENT_CERT": "cert.pem", "CLIENT_KEY": "key.pem"}
        self.env |= {f"{tool}_{name}": folder / file for tool in ("CONSUL", "NOMAD") for name, file in names.items()}
        self.copy_certificates()
        self.issue_tokens()

    def copy_certificates(self):
        for path in astuple(self.box.layout.tls)[:3]:
            shutil.copy(path, self.folder)

    def issue_tokens(self):
        """One by a rename, as Vault Agent writes, and one in place."""
        self.tokens = (
            self.box.consul.create_token(policy("consul-node")),
            self.box.nomad.create_token(policy("nomad-read")),
        )
        (staged := self.folder / "staged").write_text(f"{self.tokens[0].secret}\n")
        staged.rename(self.consul)
        self.nomad.write_text(self.tokens[1].secret)

    def rotate_tokens(self):
        consul, nomad = self.tokens
        self.issue_tokens()
        self.box.consul.revoke(consul)
        self.box.nomad.revoke(nomad)


@pytest.fixture
def files(job_host, tmp_path):
    return Files(job_host.box, tmp_path)


def test_files_caught_empty_half_written_or_missing_keep_the_last_good_ones(job_host, new_cli, files):
    daemon = new_cli(job_host.box, env=files.env).daemon("--interval", "1h")
    files.consul.write_text("")
    files.nomad.write_text(files.tokens[1].secret[:20])
    (files.folder / "key.pem").write_text("-----BEGIN")
    goes(job_host, daemon)
    files.nomad.unlink()
    goes(job_host, daemon)
    assert "keeping the last good token" in daemon.log and "keeping the last good certificates" in daemon.log
    assert health(daemon)["status"] == "ok"


def test_a_token_revoked_before_its_file_changes_fails_by_name_and_then_recovers(job_host, new_cli, files):
    daemon = new_cli(job_host.box, env=files.env).daemon("--interval", "1s")
    job_host.box.consul.revoke(files.tokens[0])
    eventually(lambda: "revoked" in "".join(health(daemon)["causes"]), "/health to name the token")
    files.issue_tokens()
    goes(job_host, daemon)
    daemon.wait_healthy()


def test_sighup_applies_a_good_configuration_and_keeps_the_old_for_a_bad_one(job_host, new_cli, tmp_path):
    cli = new_cli(job_host.box)
    (tmp_path / "nomad.token").write_text(cli.env.pop("NOMAD_TOKEN"))
    token = f"[nomad]\ntoken_file = '{tmp_path}/nomad.token'\n"
    (config := tmp_path / "config.toml").write_text(f"dry_run = true\n{token}")
    daemon = cli.daemon("--config", config)
    entry = job_host.stale()
    eventually(lambda: daemon.metric("entries", verdict="remove") >= 1)

    for text, why in (
        ("dry_run = false\nintervall = '5s'\n", "config.toml:2: unknown setting"),
        ("[", "not valid TOML"),
        (f"[nomad]\ntoken_file = '{tmp_path}/typo'\n", "typo cannot be read"),
    ):
        config.write_text(text)
        daemon.send(signal.SIGHUP)
        eventually(lambda why=why: why in daemon.log and why in "".join(health(daemon)["causes"]), "it to say why")
    config.unlink()
    daemon.send(signal.SIGHUP)
    eventually(lambda: "No such file" in daemon.log)
    assert health(daemon)["status"] == "degraded"
    consistently(lambda: entry in job_host.catalog(), "dry_run to stay in force", seconds=1)

    config.write_text(f"dry_run = false\n{token}")
    daemon.send(signal.SIGHUP)
    eventually(lambda: entry not in job_host.catalog() and health(daemon)["status"] == "ok", "the new one to act")


def test_both_tokens_and_the_certificates_rotate_and_the_next_stale_entry_goes(job_host, new_cli, files):
    """Last in the file: it moves the whole sandbox to another CA, so that the old certificate is of no use."""
    box = job_host.box
    daemon = new_cli(box, env=files.env).daemon("--interval", "1h")
    goes(job_host, daemon)
    files.rotate_tokens()
    goes(job_host, daemon)

    old = box.host.consul.api
    old.get("/v1/status/leader")
    make_tls(box.layout.tls.ca_file.parent)
    for agent in box.agents:
        agent.kill()
    box.host.consul.start(wait=False)
    eventually(lambda: "not trusted" in "".join(health(daemon)["causes"]), "the old CA to be of no use")
    with pytest.raises(ApiError):
        old.get("/v1/status/leader")
    del vars(box.layout.tls)["context"]
    box.start()

    files.copy_certificates()
    files.rotate_tokens()
    goes(job_host, daemon)
    daemon.wait_healthy()
    assert daemon.running and job_host.live <= job_host.catalog() and "Traceback" not in daemon.log
