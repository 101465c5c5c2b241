"""Whatever a job file holds, the answer is a job or a ConfigError with file and line.

FUZZ_EXAMPLES=20000 runs more examples.
"""

import json
import os
import re
from pathlib import Path
from unicodedata import normalize

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.parse import schema
from reconciler.jobs.files.parse.hcl.functions import BINARY, FUNCTIONS
from reconciler.jobs.files.parse.translate import translate
from reconciler.jobs.files.unique_names import UniqueNames
from reconciler.model.errors import ConfigError
from tests.jobs.declared.samples import API_JSON, HCL, HCL_JSON

NODE = host_node()
fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "150")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def names_in(shape):
    for name, kind in shape.fields.items():
        yield from (name, *(names_in(kind) if isinstance(kind, schema.BlockSchema) else ()))


NAMES = sorted({*names_in(schema.FILE), *schema.API_NAMES, "Name", "Label", "Job"})
WORDS = ["", "http", "tcp", "grpc", "script", "haproxy", "command", "nomad", "1s", "0", "9999999h", "/x", "80", "\0"]
WORDS += ["${MODE}", "$${MODE}", "$${x}", "${", "${TASK}", "${NOMAD_PORT_http}", "a/../b", "\ud800"]
PIECES = [
    *'{}[]()"=,:.#\\\n -',
    "${",
    "%{",
    "$${",
    "<<E\n",
    "<<-E\n",
    "\nE\n",
    "/*",
    "*/",
    "null",
    "for",
    "1e99",
    "9" * 5000,
]
scalars = st.sampled_from(WORDS) | st.integers() | st.booleans() | st.none() | st.floats() | st.text(max_size=5)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=5,
)


def outcome(text):
    try:
        job = translate(text, Path("job"), NODE)
        UniqueNames().add(job)
    except ConfigError as error:
        found = re.match(r"job:([0-9]+): \S", str(error))
        assert found and 1 <= int(found[1]) <= text.count("\n") + 1, error
        return None
    json.dumps([entry.request for entry in job.entries], allow_nan=False, ensure_ascii=False).encode()
    return job


@seed(1)
@fuzz
@given(st.sampled_from([HCL, HCL, HCL_JSON, API_JSON]), st.data())
def test_damaged_text(sample, data):
    parts = re.findall(r"\w+|\s+|.", sample)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(parts)))
        parts[at : at + data.draw(st.integers(0, 4))] = data.draw(st.lists(st.sampled_from(PIECES + NAMES), max_size=3))
    outcome("".join(parts))


@seed(2)
@fuzz
@given(st.lists(st.sampled_from(PIECES + NAMES) | st.text(max_size=3), max_size=30))
def test_noise(parts):
    outcome("".join(parts))


def containers(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from containers(child)


@seed(3)
@fuzz
@given(st.sampled_from([HCL_JSON, API_JSON]), st.data())
def test_any_value_anywhere_in_json(sample, data):
    document = json.loads(sample)
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(containers(document))
        place = found[data.draw(st.integers(0, len(found) - 1))]
        place[data.draw(st.sampled_from([*place, "name"]) | st.sampled_from(NAMES))] = data.draw(values)
    outcome(json.dumps(document, indent=1))


@seed(4)
@fuzz
@given(st.integers(1, 40), st.sampled_from(NAMES), values, st.sampled_from(["{} = {}", "{} {}", '{} "x" {}']))
def test_any_line_anywhere_in_hcl(at, name, value, form):
    lines = HCL.splitlines()
    lines.insert(at, form.format(name, json.dumps(value)))
    outcome("\n".join(lines))


TERMS = [
    "var.list",
    "var.map",
    "var.n",
    "local.x",
    "attr.a",
    '"a"',
    '""',
    '"%d"',
    "0",
    "-1",
    "1.5",
    "1e99",
    "true",
    "null",
]
TERMS += ["[]", "{}", '"\\u0000"', "var", "var.list[*]", '"."']
FORMS = ["[{}, {}]", "{{ ({}) = {} }}", "{}[{}]", '"${{{}}}${{{}}}"', "(true ? {} : {})", "(-{} + !{})", "{}.0.a == {}"]
FORMS += [f"({{}} {sign} {{}})" for sign in BINARY]
expressions = st.recursive(
    st.sampled_from(TERMS),
    lambda inner: (
        st.builds(str.format, st.sampled_from(FORMS), inner, inner)
        | st.builds("{}({})".format, st.sampled_from([*FUNCTIONS, "file"]), st.lists(inner, max_size=3).map(", ".join))
    ),
    max_leaves=6,
)
TYPES = ["string", "number", "bool", "list(string)", "set(number)", "map(bool)", "object({a=string})", "tuple([bool])"]


@seed(6)
@fuzz
@given(expressions, expressions, st.sampled_from(TYPES))
def test_any_expression(first, second, kind):
    variables = 'variables {\nlist = ["a", 1]\nmap = { a = null }\nn = 3\n}\n'
    outcome(f"{variables}locals {{ x = {first} }}\n" + HCL.replace('"café"', second))
    outcome(f'variable "v" {{\ntype = {kind}\ndefault = {first}\n}}\n' + HCL.replace('"café"', "jsonencode(var.v)"))


@seed(5)
@fuzz
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0$%"), max_size=20))
def test_any_text_comes_through_a_string_unchanged(text):
    escaped = "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    assert outcome(HCL.replace("café", escaped)).entries[0].request["Tags"] == ["front", normalize("NFC", text)]
