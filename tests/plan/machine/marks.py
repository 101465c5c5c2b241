"""The indexes and marks of the catalog's entries, and how an agent's writes change them."""

from itertools import count

from tests.plan.machine.fleet import CLIENT_ENTRY

FULL_SYNC = 120  # The longest time between two.


class CatalogCopies:
    def __init__(self, fleet):
        self._fleet, self._raft, self._synced_at = fleet, count(1), fleet.now
        self._fields, self.check_index = {}, {}

    def fields(self, host, key):
        return self._fields[host, key]

    def follow(self):
        """Gives each new entry an index, and runs the agents' full syncs when they are due."""
        fleet = self._fleet
        listed = [(host, key) for host in fleet.hosts for key in sorted(host.catalog, key=_order)]
        self._fields = {copy: self._fields.get(copy) or _created(next(self._raft)) for copy in listed}
        if fleet.now - self._synced_at >= FULL_SYNC:
            self._synced_at = fleet.now
            for copy in listed:
                if "mark" in self._fields[copy]:
                    self._write(*copy)

    def mark(self, host, marks):
        index = next(self._raft)
        for key, mark in marks.items():
            self._fields[host, key] |= {"modify_index": index, "mark": str(mark)}

    def flap_client_check(self, host):
        """The agent writes a check along with its service, and nothing else."""
        if CLIENT_ENTRY in host.catalog and self._write(host, CLIENT_ENTRY):
            self.check_index[host] = self._fields[host, CLIENT_ENTRY]["modify_index"]

    def _write(self, host, key):
        can = host.gossip_lost_at is None and key in host.agent - host.revoked
        if can:
            self._fields[host, key].pop("mark", None)
            self._fields[host, key]["modify_index"] = next(self._raft)
        return can


def _created(index):
    return {"create_index": index, "modify_index": index}


def _order(key):
    task, service = key
    return task.number if task else -1, service
