"""What every command has: help, completion, and output that suits where it goes."""

import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest

from reconciler import __version__
from reconciler.cli.main import cli as group
from tests.support.catalog import stale
from tests.support.cluster_scope import CLUSTER
from tests.support.needs import needs

COMMANDS = group.list_commands(click.Context(group))
COLOUR = re.compile(r"\x1b\[(?:[0-9]+;)*[349][0-9](?:;[0-9]+)*m")
ESCAPE = "\x1b"


@pytest.fixture
def cli(box, new_cli):
    return new_cli(box)


def parse(command, args, name):
    """As the command line would be, without running anything."""
    context = command.make_context(name, list(args))
    if isinstance(command, click.Group):
        name, command, rest = command.resolve_command(context, args[len(args) - len(context.args) - 1 :])
        parse(command, rest, name)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_the_command_accepts(name):
    command = group.get_command(click.Context(group), name)
    text = command.get_help(click.Context(command, info_name=name)).replace("\\\n", " ")
    examples = re.findall(rf"consul-reconciler ({name}\b[^\n|>#]*)", text.partition("Example")[2])
    assert examples
    for example in examples:
        parse(group, shlex.split(example), "consul-reconciler")


def test_help_lists_every_command_under_a_task_with_a_whole_sentence(cli):
    sections = cli("--help").stdout.partition("Options:\n")[2].split("\n\n")[1:]
    groups = {section.partition(":\n")[0]: re.findall(r"^  (\S+)", section, re.M) for section in sections}
    assert [name for names in groups.values() for name in names] == COMMANDS
    assert groups["Find and remove stale entries"] == ["plan", "sync", "run"]
    assert "setup" in groups["Set up a host"]
    assert not [line for section in sections for line in section.splitlines() if line.endswith("...")]


def test_help_loads_no_client_parser_or_template_engine(cli):
    log = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in loaded and not loaded & {"aiohttp", "pydantic", "lark", "gotpl"}


def test_version(cli):
    result = cli("--version")
    assert (result.code, result.stdout) == (0, f"consul-reconciler {__version__}\n")


def test_a_mistyped_command_gets_a_suggestion(cli):
    result = cli("snyc")
    assert (result.code, "'sync'" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("line", "offers"),
    [("s", "sync startup shutdown setup"), ("sync --dr", "--dry-run"), ("plan --scope c", "cluster")],
)
def test_bash_completes(cli, line, offers):
    needs("bash")
    script = f"""
        eval "$(_CONSUL_RECONCILER_COMPLETE=bash_source consul-reconciler)"
        COMP_WORDS=(consul-reconciler {line}); COMP_CWORD={len(line.split())}
        _consul_reconciler_completion consul-reconciler; echo "${{COMPREPLY[*]}}"
    """
    env = cli.environment({"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == f"{offers}\n"


def on_a_terminal(cli, args, env):
    ours, theirs = pty.openpty()
    output = b""
    with cli.popen(*args, env={"TERM": "xterm", **env}, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize("args", [("plan", *CLUSTER), ("doctor",)], ids=lambda args: args[0])
def test_colour_is_for_terminals_without_no_color(box, finished, cli, args):
    stale(box, finished, "web")
    assert COLOUR.search(on_a_terminal(cli, args, {"NO_COLOR": None}))
    plain, piped = on_a_terminal(cli, args, {"NO_COLOR": "1"}), cli(*args, env={"NO_COLOR": None})
    assert plain.strip() and piped.stdout.strip()
    assert not COLOUR.search(plain)  # A slow pass draws its progress, which moves the cursor.
    assert ESCAPE not in piped.stdout + piped.stderr


def test_a_reader_that_has_gone_causes_no_traceback(box, finished, cli):
    stale(box, finished, "web")
    with cli.popen("plan", *CLUSTER, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


@pytest.mark.parametrize("flags", ["--revoke-tokens", "--sweep-nomad-registry --no-consul", "--prune-nodes 1h"])
def test_node_scope_says_that_it_ignores_a_flag_of_cluster_scope(cli, flags):
    assert "does nothing without --scope cluster" in cli("plan", *flags.split()).stderr
