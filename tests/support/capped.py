"""Runs the real command under caps, so that a missing limit fails a test and does not exhaust the machine."""

import sys

from tests.support.cli import Cli

MIB = 1024 * 1024
# A small parent of its own, because a child's peak starts at the size of the process that forked it.
_MEASURE = """
import os, resource, sys
code = os.spawnvp(os.P_WAIT, sys.argv[2], sys.argv[2:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=open(sys.argv[1], "w"), flush=True)
sys.exit(code)
"""


class CappedCli(Cli):
    """Memory as the shipped Nomad job allows, a minute of CPU, and the usual 1,024 files."""

    memory = 512 * MIB

    def argv(self, *args):
        return ["prlimit", f"--data={self.memory}", "--cpu=60", "--nofile=1024", *super().argv(*args)]


class MeasuredCli(CappedCli):
    """`peak` is the largest resident size of its last command, in bytes."""

    def argv(self, *args):
        return [sys.executable, "-c", _MEASURE, str(self.folder / "peak"), *super().argv(*args)]

    @property
    def peak(self):
        return int((self.folder / "peak").read_text())
