"""An operator's root shell in a test machine, with management tokens. The agents run outside, on the same loopback."""

import tomllib

from tests.support.systemd import CONFIG, DAEMON, HOOKS, PROGRAM

ETC = "/etc/consul-reconciler"
TLS = "/etc/agents/tls"  # Consul's.
_FILES = {"CACERT": "ca.pem", "CLIENT_CERT": "cert.pem", "CLIENT_KEY": "key.pem"}


class Shell:
    def __init__(self, machine, box, certificates=None):
        self.machine, self.box = machine, box
        self.variables = {"CONSUL_HTTP_ADDR": box.host.consul.url, "NOMAD_ADDR": box.host.nomad.url}
        self.secrets = {"CONSUL_HTTP_TOKEN": box.consul.management_token, "NOMAD_TOKEN": box.nomad.management_token}
        self.variables |= self.secrets
        for tool, folder in (("consul", TLS), ("nomad", f"{TLS}-nomad")) if certificates else ():
            tls = certificates.cli[tool]
            for name, path in zip(_FILES.values(), (tls.ca_file, tls.cert_file, tls.key_file), strict=True):
                machine.write(f"{folder}/{name}", path.read_text(), 0o600)
            machine.run("chown", "-R", "daemon:daemon", folder)
            machine.run("chmod", "700", folder)
            self.variables |= {f"{tool.upper()}_{key}": f"{folder}/{name}" for key, name in _FILES.items()}

    def setup(self, *arguments, check=True, before=(), **variables):
        """A variable that is None is unset."""
        environment = {name: value for name, value in (self.variables | variables).items() if value}
        return self.machine.run(*before, PROGRAM, "setup", *arguments, env=environment, check=check)

    def start_units(self):
        listen = f"127.0.0.1:{self.box.ports.one()}"
        self.machine.add_unit(f"{DAEMON}.d/test.conf", f"[Service]\nEnvironment=CONSUL_RECONCILER_LISTEN={listen}\n")
        self.machine.systemctl("start", HOOKS, DAEMON)

    def read(self, path):
        return self.machine.path(path).read_text()

    def config(self):
        return tomllib.loads(self.read(CONFIG))

    def files(self):
        """Changes whenever anything is written to the machine's disk."""
        folders = [self.machine.disk / name for name in ("etc", "units", "var/lib")]
        statuses = {str(path): path.lstat() for folder in folders for path in folder.rglob("*")}
        return {path: (status.st_ino, status.st_ctime_ns) for path, status in statuses.items()}

    def may_read(self, user, path):
        argv = ("setpriv", f"--reuid={user}", f"--regid={self.machine.run('id', '-g', user).stdout.strip()}")
        return self.machine.run(*argv, "--init-groups", "cat", path, check=False).returncode == 0

    def token(self, source):
        """What the agent knows of the token in the host's file."""
        secret = self.read(self.config()[source]["token_file"]).strip()
        return getattr(self.box, source).api.using(secret).get("/v1/acl/token/self")

    def policies(self, source):
        return {link if source == "nomad" else link["Name"] for link in self.token(source)["Policies"]}


def acl_state(box):
    """Changes with any write to a policy or a token."""
    listed = (agent.api.get(f"/v1/acl/{kind}") for agent in (box.consul, box.nomad) for kind in ("policies", "tokens"))
    return [sorted((item.get("AccessorID") or item["Name"], item["ModifyIndex"]) for item in items) for items in listed]


def made_by_setup(box):
    """The tokens in Consul, and those in Nomad."""
    return [
        [token for token in agent.api.get("/v1/acl/tokens") if token[field].startswith("consul-reconciler on ")]
        for agent, field in ((box.consul, "Description"), (box.nomad, "Name"))
    ]


def forget_setup(box):
    for agent, tokens, key in zip((box.consul, box.nomad), made_by_setup(box), ("ID", "Name"), strict=True):
        for token in tokens:
            agent.api.delete(f"/v1/acl/token/{token['AccessorID']}")
        for policy in agent.api.get("/v1/acl/policies"):
            if policy["Name"].startswith("consul-reconciler-"):
                agent.api.delete(f"/v1/acl/policy/{policy[key]}")
