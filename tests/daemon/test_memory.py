"""What a daemon lets go of. benchmarks/churn_memory.py measures the whole."""

from pathlib import Path

from reconciler.clients.http.rate_limits import CONNECTIONS
from tests.support.certificates import make_tls
from tests.support.cluster_scope import entry_id
from tests.support.wait import eventually


def test_an_event_stream_that_is_replaced_leaves_no_tls_connection_open(new_sandbox, new_cli, tmp_path):
    box = new_sandbox(tls=make_tls(tmp_path))
    daemon, agent = new_cli(box).daemon("--dry-run"), box.host.consul

    def open_files():
        return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))

    before = open_files()
    for count in range(1, 4 * CONNECTIONS):  # Each new allocation needs a new subscription.
        agent.register(entry_id(), "web")
        eventually(lambda count=count: daemon.metric("held_entries") + daemon.metric("stale_entries") == count)
    assert open_files() <= before + 2 * CONNECTIONS
