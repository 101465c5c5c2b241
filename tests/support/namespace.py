"""A network namespace with nothing but its own loopback, as a container has."""

import json
import subprocess
import sys
from uuid import uuid4

from reconciler.sandbox import processes
from tests.support.needs import needs
from tests.support.wait import retry_unless

_GET = """
import http.client, json, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=30)
connection.request("GET", sys.argv[2], headers=json.loads(sys.argv[3]))
response = connection.getresponse()
print(json.dumps([response.status, response.read().decode()]))
"""


class Namespace:
    """What runs in it is marked as the sandbox's, and so ends with the sandbox at the latest."""

    def __init__(self, sandbox):
        needs("root", "ip", "unshare", "nsenter")
        self.folder = sandbox.folder / f"namespace-{uuid4().hex[:8]}"
        self.folder.mkdir()
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "ip link set lo up && echo ready && exec sleep infinity"],
            stdout=subprocess.PIPE,
            env=processes.clean_environment() | {processes.MARK: str(self.folder)},
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]

    def take(self, cli):
        """From now on, this `Cli` runs its commands inside."""
        outside = cli.argv
        cli.argv = lambda *args: [*self.enter, *outside(*args)]
        return cli

    def get(self, port, path, headers=None):
        """The status and text of a page on the namespace's own loopback."""
        argv = [*self.enter, sys.executable, "-I", "-S", "-c", _GET, str(port), path, json.dumps(headers or {})]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)
        retry_unless(done.returncode == 0, done.stderr[-200:])
        return tuple(json.loads(done.stdout))

    def close(self):
        processes.cut_power(self.folder)
        self._holder.communicate(timeout=60)
