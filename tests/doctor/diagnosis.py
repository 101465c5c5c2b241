"""`doctor --json`, read for a test."""

import json
import subprocess
from uuid import uuid4

from tests.support.wait import retry_unless


class Diagnosis:
    def __init__(self, code, document):
        self.checks = document["checks"]
        self.faults = {check["name"] for check in self.checks if check["status"] == "fault"}
        assert (code, document["healthy"]) == (int(bool(self.faults)), not self.faults), self
        assert all(check["fix"] for check in self.checks if check["status"] in ("fault", "warning")), self

    def said(self, status, name):
        """The detail and the fix of each such check."""
        found = [c for c in self.checks if (c["status"], c["name"]) == (status, name)]
        return "\n".join(f"{check['detail']}; {check['fix']}" for check in found)

    def expect(self, status, name, *words):
        said = self.said(status, name)
        retry_unless(said and all(word in said for word in words), f"no {status} for {name} with {words} in:\n{self}")
        return self

    def __repr__(self):
        return "\n".join(" | ".join(check.values()) for check in self.checks)


def diagnose(cli, *args, **env):
    result = cli("doctor", "--json", *args, env=env)
    return Diagnosis(result.code, result.json)


def diagnose_under(wrapper, cli, *args, **env):
    """`wrapper` is a command that runs its arguments, such as `unshare`."""
    argv = [*wrapper, *cli.argv("doctor", "--json", *args)]
    done = subprocess.run(argv, env=cli.environment(env), capture_output=True, check=False, timeout=120)
    assert done.stdout, done.stderr
    return Diagnosis(done.returncode, json.loads(done.stdout))


def unique(prefix):
    return f"{prefix}-{uuid4().hex[:8]}"
