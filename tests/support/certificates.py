"""Throw-away certificates, made by `nomad tls` and `consul tls` as an operator would make them."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import trustme

from reconciler.sandbox.binaries import CONSUL_VERSION, NOMAD_VERSION, fetch
from tests.support.sandbox.api import Tls

NAMES = ("127.0.0.1", "localhost", "server.global.nomad", "client.global.nomad", "server.dc1.consul")


class Authority:
    """A CA of `tool`, which is "consul" or "nomad", in a new folder."""

    def __init__(self, tool, folder):
        self.tool, self.folder = tool, folder
        self._program = fetch(tool, {"consul": CONSUL_VERSION, "nomad": NOMAD_VERSION}[tool])
        self.ca_file, self._key_file = folder / f"{tool}-agent-ca.pem", folder / f"{tool}-agent-ca-key.pem"
        folder.mkdir(parents=True)
        self._run("ca", "create")

    def issue(self, role, *flags):
        """`role` is "server", "client" or "cli". Nomad makes only one certificate of each."""
        before = set(self.folder.iterdir())
        self._run("cert", "create", f"-{role}", *flags)
        cert_file, key_file = sorted(set(self.folder.iterdir()) - before, key=lambda path: len(path.name))
        return Tls(self.ca_file, cert_file, key_file)

    def issue_by_hand(self, **options):
        """For what the tools cannot make, such as a certificate that has expired. Gives a leaf of trustme."""
        return trustme.CA.from_pem(self.ca_file.read_bytes(), self._key_file.read_bytes()).issue_cert(*NAMES, **options)

    def _run(self, *arguments):
        subprocess.run([self._program, "tls", *arguments], cwd=self.folder, capture_output=True, check=True)


class Certificates:
    """A CA for each tool, and a certificate for each role with only the names that the tool gives it."""

    def __init__(self, folder):
        self.authorities = {tool: Authority(tool, folder / tool) for tool in ("consul", "nomad")}
        self.cli = {tool: authority.issue("cli") for tool, authority in self.authorities.items()}
        # A sandbox shows one certificate to both tools, so the agents trust both CAs.
        both = folder / "both-cas.pem"
        both.write_text("".join(authority.ca_file.read_text() for authority in self.authorities.values()))
        self._tls = Tls(both, self.cli["nomad"].cert_file, self.cli["nomad"].key_file)
        self._consul = self.authorities["consul"].issue("server")
        self._server, self._client = map(self.authorities["nomad"].issue, ("server", "client"))

    def layout(self, *, combined=False):
        """Arguments for `new_sandbox`. An agent that is server and client has the server's certificate."""

        def files(tls):
            return {"cert_file": str(tls.cert_file), "key_file": str(tls.key_file)}

        return {
            "tls": self._tls,
            "combined": combined,
            "consul_config": files(self._consul),
            "server_config": {"tls": files(self._server) | {"verify_server_hostname": True}},
            "client_config": {
                "tls": files(self._server if combined else self._client) | {"verify_server_hostname": True}
            },
        }


def make_tls(folder, *, mutual=True, names=NAMES):
    """One certificate with all of `names`, from a new CA. It replaces what the folder had."""
    folder.mkdir(parents=True, exist_ok=True)
    tls = Tls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem", mutual)
    flags = (f"-additional-{'ipaddress' if name[0].isdigit() else 'dnsname'}={name}" for name in names)
    with tempfile.TemporaryDirectory() as scratch:
        made = Authority("nomad", Path(scratch, "ca")).issue("server", *flags)
        for field in ("ca_file", "cert_file", "key_file"):
            shutil.copyfile(getattr(made, field), getattr(tls, field))
    return tls
