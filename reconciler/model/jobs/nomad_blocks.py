"""Says when Nomad's own `template` block writes its file again."""

import re
from collections.abc import Iterable

from reconciler.model.jobs.placed_allocation import NomadBlock

_DATA_FUNCTION = re.compile(
    r"(?<![\w.$])(?:caLeaf|caRoots|connect|datacenters|(?:ex|im)portedServices|file|key|keyExists|keyOrDefault|ls|nodes?"
    r"|nomadServices?|nomadVar\w*|partitions|peerings|pkiCert|safeLs|safeTree|secrets?|services?|tree)\b"
)
_LITERAL = r'"(?:\\.|[^"\\\n])*+"?|`[^`]*+`?|\'(?:\\.|[^\'\\\n])*+\'?|/\*.*?(?:\*/|\Z)'


def reads_data(text: str, left: str = "{{", right: str = "}}") -> bool:
    """Whether a template calls a function whose answer Nomad watches. It need not be one that can be compiled here."""
    action = f"{re.escape(left or '{{')}((?:{_LITERAL}|(?!{re.escape(right or '}}')}).)*+)"
    actions = re.findall(action, text, re.DOTALL)
    return any(_DATA_FUNCTION.search(re.sub(_LITERAL, " ", each, flags=re.DOTALL)) for each in actions)


def why_written_again(block: NomadBlock, of_its_task: Iterable[NomadBlock]) -> str:
    """Empty if Nomad leaves the file alone while the task runs. New data for one block makes it render them all."""
    for each in () if block.once else (block, *of_its_task):
        which = "its own block" if each is block else f"the task's block for {each.dest_path}"
        if not each.once and each.source_path:
            return f"{which} has a source, which may read data"
        if not each.once and reads_data(each.embedded_tmpl, each.left_delim, each.right_delim):
            return f"{which} reads data"
    return ""
