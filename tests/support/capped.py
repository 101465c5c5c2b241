"""Runs the real command under caps, so that a missing limit fails a test and does not exhaust the machine."""

from tests.support.cli import Cli

MIB = 1024 * 1024


class CappedCli(Cli):
    """Memory as the shipped Nomad job allows, a minute of CPU, and the usual 1,024 files."""

    memory = 512 * MIB

    def argv(self, *args):
        return ["prlimit", f"--data={self.memory}", "--cpu=60", "--nofile=1024", *super().argv(*args)]
