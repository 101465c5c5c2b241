"""Which sockets listen on a port. A restarted program has other ones, which no API of Nomad's would tell."""

from contextlib import suppress
from pathlib import Path

from reconciler.host.boot import boot_id


def listeners(port: int) -> frozenset[str]:
    """Names that are never used again, in this boot or another. Empty if there are none, or they cannot be seen."""
    boot, found = boot_id(), set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path("/proc/self/net", table).open() as rows:
            next(rows, None)
            for fields in map(str.split, rows):
                if fields[3] != "0A":
                    break  # The kernel lists listening sockets first, and a busy host has many others.
                if fields[1].endswith(f":{port:04X}"):
                    found.add(f"{boot}/{fields[9]}")
    return frozenset(found)
