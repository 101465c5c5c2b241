import re

from tests.support.cli import ROOT


def test_only_a_plan_and_the_remove_command_make_a_removal():
    source = ROOT / "reconciler"
    makers = {
        str(file.relative_to(source)) for file in source.rglob("*.py") if re.search(r"\bRemoval\(", file.read_text())
    }
    assert makers == {"plan/result.py", "entries/remove.py"}
