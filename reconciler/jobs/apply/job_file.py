"""Reads a Nomad job file with Nomad's own CLI. The API's parser refuses `file()` and takes no var files."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reconciler.host.child_processes import child_environment
from reconciler.model.errors import ConfigError

_TIMEOUT = 60


def read_job_file(path: Path, variables: Sequence[str], var_files: Sequence[Path]) -> dict[str, Any]:
    """Returns the job as `nomad job run` would submit it."""
    for each in (path, *var_files):
        if not each.is_file():
            raise ConfigError(f"{each}: there is no such file")
    flags = ["-json"] if path.suffix.lower() == ".json" else []
    flags += [*(f"-var={each}" for each in variables), *(f"-var-file={each}" for each in var_files)]
    argv = ["nomad", "job", "run", "-no-color", "-output", *flags, "--", str(path)]
    env = child_environment({name: value for name, value in os.environ.items() if name.startswith("NOMAD_VAR_")})
    try:
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=False
        )
        if done.returncode:
            raise ConfigError(f"Nomad cannot read {path}:\n{done.stderr.decode(errors='replace').strip()}")
        job: dict[str, Any] = json.loads(done.stdout)["Job"]
    except FileNotFoundError:
        raise ConfigError("apply reads the job file with the `nomad` command; put that on PATH") from None
    except (OSError, ValueError, KeyError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"`nomad job run -output {path}` gave no job ({type(error).__name__}); try it") from None
    return job
