"""Keeps the manual's examples and reference in step with the code."""

import json
import re
import shlex

import click
import pytest

from reconciler.cli.main import cli
from reconciler.config import settings
from reconciler.config.loading import PREFIX, VARIABLES, load_settings
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.policy import Scope
from reconciler.model.report import Report
from reconciler.state.database import FORMAT
from reconciler.state.journal import LIMIT
from tests.support.cli import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("tests/*/README.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_command_line_in_the_manual_is_accepted():
    scripts = "\n".join(block for page in PAGES for block in blocks(page.read_text(), "sh")).replace("\\\n", "")
    lines = re.findall(r"(?:^|-- |sudo |=\S+ )consul-reconciler ([a-z][^|#&>\n]*)", scripts, re.M)
    assert len(lines) > 10
    for line in lines:
        name, *arguments = shlex.split(line)
        command = cli.commands[name]
        command.make_parser(click.Context(command)).parse_args(arguments)


def test_every_configuration_in_the_manual_loads(tmp_path):
    examples = [block for page in PAGES for block in blocks(page.read_text(), "toml")]
    assert examples
    for example in examples:
        (tmp_path / "config.toml").write_text(example)
        assert load_settings(tmp_path / "config.toml", {}, {}) != settings.Settings()


def test_the_reference_names_every_command_setting_and_variable():
    sections = (settings.Settings, settings.ConsulSettings, settings.NomadSettings, settings.ClusterSettings)
    names = {name for section in sections for name in section.model_fields} - {"consul", "nomad", "cluster"}
    names |= {name for name in VARIABLES if not name.startswith(PREFIX)} | set(cli.commands)
    rows = "\n".join(line for line in text_of("configuration.md").splitlines() if line.startswith("|"))
    assert {name for name in names if f"`{name}`" not in rows} == set()


def test_every_flag_and_reason_is_explained_somewhere():
    manual = "\n".join(page.read_text() for page in PAGES)
    flags = {flag for command in cli.commands.values() for option in command.params for flag in option.opts[:1]}
    # The reference says once that a flag overrides the setting of its name.
    own = {flag for flag in flags if flag[2:].replace("-", "_") not in settings.Settings.model_fields}
    assert {flag for flag in own if flag.startswith("--") and flag not in manual} == set()
    assert {reason for reason in Reason if f"`{reason}`" not in manual} == set()


def test_the_json_example_has_the_reports_fields():
    [example] = map(json.loads, blocks(text_of("configuration.md"), "json"))
    finding = Finding("node", "id", "service", None, Verdict.KEEP, Reason.NOT_OURS, "")
    real = Report(Scope.NODE, (finding,)).as_json()
    assert (example.keys(), example["findings"][0].keys()) == (real.keys(), real["findings"][0].keys())


def test_the_states_format_and_limit_are_as_described():
    assert f"the format, now {FORMAT}." in text_of("architecture.md")
    assert f"The last {LIMIT:,} removals" in text_of("architecture.md")
