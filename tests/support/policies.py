"""The shipped policies, whole and with one rule taken out. A rule is one line."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "deploy" / "policies"


def policy(*names):
    return "\n".join((FOLDER / f"{name}.hcl").read_text() for name in names)


def rules(name):
    return [line for line in policy(name).splitlines() if line and not line.startswith("#")]


def without(rule, *names):
    text = policy(*names)
    assert rule in text
    return text.replace(rule, "")


def each_rule(name):
    """Runs a test once for each `rule` of the policy, in `make test-full`."""
    cases = [pytest.param(rule, id=rule.split()[0], marks=pytest.mark.full) for rule in rules(name)]
    return pytest.mark.parametrize("rule", cases)
