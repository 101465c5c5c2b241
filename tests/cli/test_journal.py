"""What a real journald makes of the output. It runs in a mount namespace, so the machine's journal is not touched."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.catalog import stale
from tests.support.needs import needs
from tests.support.wait import eventually

# As for a unit: both streams are one socket, which JOURNAL_STREAM names.
AS_A_UNIT = 'export JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2); "$@"; echo ended'
START = """
mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /var/log; mkdir -p /run/systemd/journal /run/upper /run/work
mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work /etc
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
printf '[Journal]\\nReadKMsg=no\\nAudit=no\\nForwardToWall=no\\n' >/etc/systemd/journald.conf
exec /lib/systemd/systemd-journald
"""


@pytest.fixture
def journalled(box, new_cli):
    """Runs a command, and returns each of its lines with its priority."""
    needs("root", "unshare", "nsenter", "systemd-cat", "journalctl")
    cli = new_cli(box)
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", START], stderr=subprocess.DEVNULL) as journald:
        inside = ["nsenter", f"--mount=/proc/{journald.pid}/ns/mnt"]

        def lines():
            read = subprocess.run([*inside, "journalctl", "-ojson", "-tunit"], capture_output=True, check=False)
            found = [(int(row["PRIORITY"]), row["MESSAGE"]) for row in map(json.loads, read.stdout.splitlines())]
            return found if (6, "ended") in found else None

        def run(*args, env=None, argv=None):
            argv = [*inside, "systemd-cat", "-tunit", "sh", "-c", AS_A_UNIT, "sh", *(argv or cli.argv(*args))]
            subprocess.run(argv, env=cli.environment(env), check=True, timeout=120)
            return eventually(lines, "journald to have the last line")

        try:
            socket = f"/proc/{journald.pid}/root/run/systemd/journal/stdout"
            eventually(lambda: _is_journald(journald.pid) and Path(socket).exists(), "journald to listen")
            yield run
        finally:
            journald.kill()


def _is_journald(pid):
    return Path(f"/proc/{pid}/comm").read_text().startswith("systemd-journal")


def test_a_removal_is_one_line(box, finished, journalled):
    entry = stale(box, finished, "web")
    [(priority, line)] = [row for row in journalled("sync", "--scope", "cluster") if entry in row[1]]
    assert priority == 6 and "service deregistered" in line


def test_a_warning_has_its_priority(journalled):
    lines = journalled("sync", "--revoke-tokens")
    assert [priority for priority, line in lines if line.startswith("warning: revoke_tokens")] == [4]


@pytest.mark.parametrize(
    ("args", "env"), [(["--grace", "5"], {}), ([], {"CONSUL_HTTP_TOKEN": "6b1c0d1e-0000-4000-8000-000000000000"})]
)
def test_an_error_has_its_priority(journalled, args, env):
    errors = [priority for priority, line in journalled("sync", *args, env=env) if line.startswith("error: ")]
    assert errors == [3]


def test_a_line_of_the_log_has_its_priority_and_stays_json(journalled):
    script = "from reconciler.config.logs import *; configure_logging('info', 'json'); logging.warning('look')"
    [(priority, line), _] = journalled(argv=[sys.executable, "-c", script])
    assert (priority, json.loads(line)["message"]) == (4, "look")


def test_output_that_is_redirected_has_no_prefix(box, new_cli):
    result = new_cli(box)("sync", "--revoke-tokens", env={"JOURNAL_STREAM": "8:12345"})
    assert result.stderr.startswith("warning: revoke_tokens")
