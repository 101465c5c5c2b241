"""The manual's examples, for tests that run them as they are written."""

import re
import subprocess

from tests.support.cli import ROOT


def examples(page, heading, language="sh"):
    """The code blocks of one language between this heading and the next."""
    parts = re.split(r"^##+ (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.M)
    return re.findall(rf"^```{language}\n(.*?)^```", parts[parts.index(heading) + 1], re.M | re.S)


def run_script(machine, script, *, cwd=ROOT, env=None, codes=(0,), timeout=600):
    """The output of a shell script, run as root on a host with containers."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = machine.environment | {"HOME": str(machine.folder)} | (env or {})
    process = machine.popen(["env", f"--chdir={cwd}", "sh", "-ec", script], env=variables, **options)
    output, errors = process.communicate(timeout=timeout)
    assert process.returncode in codes, f"{script}\n{output[-1000:]}\n{errors[-1000:]}"
    return output
