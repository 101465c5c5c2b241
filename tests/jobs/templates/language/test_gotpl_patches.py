"""The patches never run on a gotpl that they were not written for."""

import subprocess
import sys

import pytest

from tests.support.cli import ROOT

VALIDATE = """
import atexit, gotpl
from gotpl._compat.gofmt import _core
from gotpl.parse import lexer, parser
{change}
atexit.register(lambda: print("untouched" if parser.lex is lexer.lex else "patched"))
from reconciler.cli.main import main
main()
"""
JOB = """
job "web" {
  group "web" {
    task "web" {
      driver = "systemd"
      config { unit = "web.service" }
      template {
        data        = "{{ 0xFE }}"
        destination = "/etc/web.conf"
      }
    }
  }
}
"""


@pytest.fixture
def validate(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "web.nomad.hcl").write_text(JOB)
    (tmp_path / "config.toml").write_text("# The defaults.\n")

    def run(change):
        flags = ["--jobs", tmp_path / "jobs", "--config", tmp_path / "config.toml"]
        argv = [sys.executable, "-c", VALIDATE.format(change=change), "validate", *flags]
        return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=60, check=False)

    return run


def test_the_pinned_release_is_patched(validate):
    result = validate("")
    assert (result.returncode, result.stdout.split()[-1]) == (0, "patched"), result.stderr


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ("gotpl.__version__ = '9.0.0'; del _core._Directive", "pip install gotpl=="),
        ("del _core._type_name", "has no _type_name; reinstall consul-reconciler"),
    ],
)
def test_another_gotpl_is_refused_in_one_line_and_left_untouched(validate, change, fix):
    result = validate(change)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout.split()[-1]) == (1, "untouched")
    assert line.startswith("error: ") and fix in line
