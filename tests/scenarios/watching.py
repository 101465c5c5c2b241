"""A daemon, and what its status document and its journal say that it did."""

import json
import time
from collections import defaultdict

from tests.support.cluster_scope import CLUSTER, QUICK, config, fleet_env, more_passes
from tests.support.wait import NotYet, eventually, retry_unless

GRACE = 2
LIVE = ("keep", "allocation_live")
SERVING = ("hold", "still_serving")
UNCONFIRMED = ("hold", "unconfirmed")
# Far above what anything here needs: a deadline costs nothing while things work.
PATIENCE = 120


def in_scope(scope, box, new_cli, host=None):
    """A command line and its flags: beside the host's agents in node scope, beside the servers in cluster scope."""
    if scope == "node":
        return new_cli(box, host), ()
    cli = new_cli(box, env=fleet_env(box))
    return cli, (*CLUSTER, *config(cli, QUICK))


def removals(cli):
    """The reasons for which each entry's removal was begun, whatever came of it."""
    reasons = defaultdict(set)
    for record in cli("history", "--json", "--limit", "0").json["records"]:
        reasons[record["id"]].add(record["reason"])
    return dict(reasons)


class Watcher:
    def __init__(self, cli, flags=(), *, grace=GRACE, wait=True):
        self.cli, self.grace = cli, grace
        # Inside a machine it listens on that machine's address, where the status document is off by default.
        env = {"CONSUL_RECONCILER_STATUS_PAGE": "true"}
        self.daemon = cli.daemon(*flags, "--grace", f"{grace}s", "--interval", "1s", env=env, wait=wait)

    def verdicts(self, entries):
        """The distinct (verdict, reason) pairs of the last pass, with None for an entry that it did not see."""
        code, text = self.daemon.get("/v1/status?filter=_nomad-&limit=1000")
        assert code == 200, text
        found = {row["id"]: (row["verdict"], row["reason"]) for row in json.loads(text)["findings"]["rows"]}
        return {found.get(entry) for entry in entries}

    def wait_for(self, entries, verdict):
        def judged():
            found = self.verdicts(entries)
            retry_unless(found == {verdict}, found)
            return True

        eventually(judged, f"the verdict {verdict}", timeout=PATIENCE, interval=0.25)

    def outlast_grace(self):
        """Returns once passes have begun more than a grace period after one that saw the present state."""
        more_passes(self.daemon)
        end = time.monotonic() + self.grace
        while time.monotonic() < end:
            more_passes(self.daemon, 1)
        more_passes(self.daemon)

    def wait_removed(self, box, node, entries):
        """The reasons for which the daemon, and nobody else, removed these entries."""

        def gone():
            if entries & box.consul.catalog(node).keys():
                raise NotYet(self.verdicts(entries))
            return True

        eventually(gone, "the entries to go", timeout=PATIENCE, interval=0.25)
        removed = removals(self.cli)
        assert entries <= removed.keys(), "something else removed them"
        return {entry: removed[entry] for entry in entries}
