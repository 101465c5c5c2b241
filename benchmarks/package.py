"""A hook's start from the package, beside the same from a virtual environment.

Each runs the whole of `shutdown --force` on a real Consul agent with nothing to remove. The package is the tar archive
of `make packages`, unpacked in a temporary folder and started as its first line says. The virtual environment has
the same source and locked dependencies, on the Python that runs the benchmark. They take turns, and each figure
is a median.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.table import Row
from tests.support.cli import ROOT, Cli
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.packages import build_packages

ROUNDS = 21


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        commands = _from_package(Path(name)), _from_venv(Path(name, "venv"))
        with Sandbox(Layout(nomad=False)) as box, closing(Cli(box)) as cli:
            # A unit has neither. With a bundle named, both would spend their time on reading it.
            environment = cli.environment(dict.fromkeys(["PYTHONPATH", "SSL_CERT_FILE", "SSL_CERT_DIR"]))

            def seconds(command: list[str | Path]) -> float:
                started = time.perf_counter()
                argv = [*command, "shutdown", "--force", "--state-dir", cli.state_dir]
                subprocess.run(argv, env=environment, capture_output=True, check=True)
                return time.perf_counter() - started

            ours, venv = map(median, zip(*(map(seconds, commands) for _ in range(ROUNDS)), strict=True))
    return [
        Row(
            "Start-up of `shutdown` from the package",
            "s",
            ours,
            venv,
            "a virtual environment",
            "no slower",
            ours <= venv,
        )
    ]


def _from_package(folder: Path) -> list[str | Path]:
    subprocess.run(["tar", "-C", folder, "-xf", build_packages(folder).tar], check=True)
    program = folder / "opt/consul-reconciler/bin/consul-reconciler"
    python, flags = program.read_text().splitlines()[0].removeprefix("#!/").split()
    return [folder / python, flags, program]


def _from_venv(venv: Path) -> list[str | Path]:
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(
        [venv / "bin/pip", "install", "--quiet", "--constraint", ROOT / "requirements.lock", ROOT], check=True
    )
    return [venv / "bin/consul-reconciler"]
