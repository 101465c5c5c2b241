"""HCL's variables, locals and expressions give what Nomad's own parser gives, or an error."""

import json
import re
import subprocess

import pytest

from reconciler.jobs.files.folder import read_paths
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.parse.hcl.functions import BINARY, FUNCTIONS
from reconciler.jobs.templates.syntax_check import syntax_errors
from reconciler.sandbox.binaries import NOMAD_VERSION, fetch
from tests.jobs.declared.declared_host import job, service, write

DECLARATIONS = """
variable "name" { default = "billing" }
variable "replaced" { default = "default" }
variable "port" {
  type        = number
  description = "Has no default."
  validation {
    condition     = var.port > 1024 && !contains([8500, 4646], var.port)
    error_message = "Take a free port."
  }
}
variable "as_string" {
  type    = string
  default = 1.50
}
variable "on" {
  type    = bool
  default = "true"
}
variable "like_its_default" { default = { size = 1 } }
variable "zones" { type = set(string) }
variable "numbers" {
  type    = list(number)
  default = ["03", 2]
}
variable "limits" {
  type    = map(object({ max = number, names = tuple([string, bool]) }))
  default = { a = { max = "5", names = [1, true], dropped = 0 } }
}
variable "nothing" { default = null }
variables {
  short = ["x", "y"]
}
locals {
  second = "${local.first}-2"
  first  = upper(var.name)
  later  = "${NOMAD_JOB_NAME}"
  unused = uuidv4()
}
"""
VAR_FILE = """
replaced         = "given"
port             = "8080"
zones            = ["b", "a", "b", 10]
like_its_default = { size = "07", dropped = true }
"""
EXPRESSIONS = r"""
var.name
var["replaced"]
var.port + 1
var.as_string
var.on ? "yes" : "no"
jsonencode([var.like_its_default, var.zones, var.numbers, var.limits, var.nothing, var.on, var.port])
var.short[1]
var.short.0
var.short["1"]
var.limits.a["max"]
local.second
local.later
attr.kernel.name
"${attr.unique.network.ip-address} ${NOMAD_UPSTREAM_ADDR_user-db} ${ spaced } ${variable} ${local-x}"
"group ${3}, ${007}, ${1.10}, ${1e3}, ${1e-7}, ${1e25}, ${-4}, ${true}, ${5-2}"
0.0000001
"$${var.name} $$ $${ a} %%{ if } 100% $x {y} $$${x} $${a:-${var.name}}"
"\u0024{var.name} \"\\\t\U0001F600 e\u0301"
"${"a}${"b"}"}${{ k = "v" }.k}"
"$${"
"%%{ $${a:-${upper("}")}"
jsonencode({ 007 = 1, 1.50 = 2, 5-2 = 3, a-1 = 4, null = 5 })
jsonencode([true ? [] : var.zones, true ? var.zones : ["b", "a"], true ? split(",", "b,a") : var.zones])
jsonencode("${var.short}")
(2 + 3 * 4 - 8 / 2) % 7
"1" + "2"
-var.port
jsonencode([1 < 2, 2 <= 1, 1.5 > 1, 2 >= 2, 1 == "1", 1 == true, 1 != 1.0, var.nothing == null, true || false && false])
jsonencode([true ? 1 : "a", false ? var.short[9] : 2, true ? null : 1, true ? [] : ["a"], true ? { a = 1 } : {}])
base64encode("é?")
chomp("a\r\n\n")
jsonencode(concat(var.numbers, ["a"]))
jsonencode(concat(split(",", "a"), var.numbers))
contains(["1"], 1)
format("%s:%d%% %s %d", var.name, var.port, 1.5, "4")
join("-", var.short, [1, true])
jsonencode({ b = "<é&\n\u2028\u0001>", a = [1.5, null], (var.name) = {}, "q r" : 1 })
jsonencode(keys({ b = 1, a = 2 }))
length(var.short)
lower("ÀΣ")
jsonencode(merge({ a = 1, b = 1 }, null, { b = "2" }))
replace("a.b./c/", "/c/", "$1")
replace("ab", "", "-")
jsonencode([split(",", ""), split("", "ab"), split(",", "a,,b")])
trimprefix("aab", "a")
trimsuffix("abb", "b")
trimspace(" \u00a0a\u001f\n")
file("texts/windows.txt")
"<${trimspace(file("texts/${var.name}.txt"))}>"
""".strip().splitlines()
EXPRESSIONS += [
    '<<-EOT\n    a "${var.name}" \\n\n\n      ${join("}", [\n"b",\n"c"])} $${d}\n    ${2}\n  EOT',
    "<<EOT\n  ${var.port}\nEOT",
    "(\n1 # A comment.\n+ 2 /* Another. */* 3\n)",
]


def task(*body):
    return "\n".join(['task "t" {', 'driver = "systemd"', 'config { unit = "t" }', *body, "}"])


def template(expression, number=0):
    return f'template {{\ndestination = "/srv/{number}"\ndata = {expression}\n}}'


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "texts").mkdir(mode=0o755)
    write(tmp_path / "texts/billing.txt", " ${var.name} is not evaluated here\n")
    write(tmp_path / "texts/windows.txt", "\ufeffone\r\ntwo")
    write(tmp_path / "a.vars", VAR_FILE)
    return tmp_path


def ours(folder, text):
    return read_paths([write(folder / "a.hcl", text)], host_node())


def nomads(folder):
    """`-output` only parses, and asks no server."""
    argv = [fetch("nomad", NOMAD_VERSION), "job", "run", "-output", "-var-file", "a.vars", "a.hcl"]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, check=False, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_expression_gives_the_text_that_nomad_gives(folder):
    assert not [name for name in [*FUNCTIONS, *BINARY] if name not in DECLARATIONS + "".join(EXPRESSIONS)]
    templates = [template(expression, number) for number, expression in enumerate(EXPRESSIONS)]
    snapshot = ours(folder, DECLARATIONS + job("a", task(*templates)))
    assert not snapshot.errors
    theirs = [t["EmbeddedTmpl"] for t in json.loads(nomads(folder))["Job"]["TaskGroups"][0]["Tasks"][0]["Templates"]]
    texts = [each.data for each in snapshot.tasks[0].templates]
    assert dict(zip(EXPRESSIONS, texts, strict=True)) == dict(zip(EXPRESSIONS, theirs, strict=True))


def test_a_job_with_variables_is_the_job_that_nomad_reads(folder):
    upstream = 'upstreams {\ndestination_name = "user-db"\nlocal_bind_port = var.port + 1\n}'
    connect = f"connect {{\nsidecar_service {{\nproxy {{\n{upstream}\n}}\n}}\n}}"
    body = ['port = "http"', "tags = concat(var.short, [local.later])", "meta { first = local.first }", connect]
    env = 'env {\nHOST = node.unique.name\nDB = "${NOMAD_UPSTREAM_ADDR_user-db}"\nON = var.on\n}'
    # Nomad's JSON always has these, and a setting that is left out is not the same as its default.
    given = 'perms = "0644"\nsplay = "5s"\nchange_mode = "restart"'
    parts = service("${var.name}", *body), task(env, template(f'file("texts/billing.txt")\n{given}'))
    snapshot = ours(folder, DECLARATIONS + job("a", *parts, http="var.port"))
    assert not snapshot.errors
    [entry], [declared] = snapshot.entries, snapshot.tasks
    assert (entry.service.name, entry.request["Port"], entry.service.tags) == ("billing", 8080, ("x", "y", "a"))
    assert (declared.env["HOST"], declared.env["DB"]) == (host_node().name, "127.0.0.1:8081")
    theirs = read_paths([write(folder / "nomad.json", nomads(folder))], host_node())
    assert (theirs.errors, theirs.tasks, theirs.entries[0].request) == ((), snapshot.tasks, entry.request)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("var.nmae", 'did you mean "name"?'),
        ("local.unused", '"uuidv4()" is not supported'),
        ("var.short", "must be a string"),
        ('"a${var.short}"', "needs a string"),
        ('"a${var.nothing}"', "needs a string"),
        ("var.short[2]", "no such element"),
        ("var.short[-1]", "no such element"),
        ('meta["a"]', "no such element"),
        ("0.1 + 0.2", "only whole numbers"),
        ("1 / 0", "gives a whole number"),
        ("-7 % 2", "positive numbers"),
        ("0.12345678901234567890", "at most 15 digits"),
        ("var.numbers == [3, 2]", "comparing two lists"),
        ("true ? 1 : false", "different types"),
        ('upper("ß")', "not supported"),
        ('format("%5s", "a")', "only %s, %d and %%"),
        ('lower("a", "b")', "wrong number of arguments"),
        ("join(var.short...)", "write each argument out"),
        ('jsonencode(true ? ["b", "a"] : var.zones)', "would sort"),
        ('jsonencode(true ? { a = ["b", "b"] } : { a = var.zones })', "would sort"),
        ("jsonencode({ var.nmae = 1 })", "is not declared"),
        ('file("texts")', "name a file"),
        ("[for x in var.short : x][0]", "not supported"),
        ("var.short[*]", "not supported"),
        ('"%{ if var.on }a%{ endif }"', "as $${ or %%{"),
        ("<<E\n${~ var.name}\nE", "as $${ or %%{"),
        ("<<E\n${HOME:-/root}\nE", "as $${ or %%{"),
        ("<<E\n${1) + (2}\nE", "as $${ or %%{"),
        ("<<E\n${var.name\nE", "as $${ or %%{"),
        ('file("absent")', "there is no file"),
        ('file("a\\u0000")', "null byte"),
    ],
)
def test_what_cannot_be_evaluated_as_nomad_would_is_an_error(folder, expression, words):
    [error] = ours(folder, DECLARATIONS + job("a", task(template(expression)))).errors
    assert re.match(rf"{folder}/a.hcl:\d+: .*{re.escape(words)}", error)


def doubling(first, form):
    lines = [f"l{number + 1} = {form.replace('@', f'local.l{number}')}" for number in range(30)]
    return "\n".join(["locals {", f"l0 = {first}", *lines, "x = local.l30", "}"])


@pytest.mark.parametrize(
    ("declarations", "words"),
    [
        ('variable "v" {}', 'a.hcl:1: the variable "v" has no value; give it a default, or set it in'),
        ('variable "v" { default = attr.cpu.arch }', "a variable's value cannot use"),
        ('variable "v" { default = file("a.vars") }', "a variable's value cannot use"),
        ('variable "v" {\ntype = "string"\ndefault = 1\n}', "is not a supported type"),
        ('variable "v" {\ntype = number\ndefault = "many"\n}', "a.hcl:3: this does not fit the type"),
        ('variable "v" {\ndefault = 1\ndefualt = 2\n}', 'did you mean "default"?'),
        ('variable "v" { default = 1 }\nvariables { v = 2 }', "repeated (first on line 1)"),
        ('variable "v" {\ndefault = 1\nvalidation {\ncondition = var.v > 1\nerror_message = "Few."\n}\n}', '"Few."'),
        ("locals {\nx = local.y\ny = local.x\n}", "depends on itself"),
        ('locals { x = "${NOMAD_JOB_NAEM}" }', "unknown variable ${NOMAD_JOB_NAEM}"),
        (doubling('"ab"', '"${@}${@}"'), "more than 4 MiB"),
        (doubling('"ab"', 'replace(@, "", @)'), "more than 4 MiB"),
        (doubling('"' + "a" * 100 + '"', "[@, @]"), "more than 4 MiB"),
        ("locals { x = " + '"${' * 2000 + "1" + '}"' * 2000 + " }", "more than 4 MiB"),
        (doubling("9", "@ * @"), "too large"),
        ("locals { x = " + "1 + " * 5000 + "1 }", "more than 100 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_a_variable_or_a_local(folder, declarations, words):
    (folder / "a.vars").unlink()
    used = "local.x" if declarations.startswith("locals") else "var.v"
    [error] = ours(folder, f"{declarations}\n" + job("a", service("a", f"tags = [{used}]"), task())).errors
    assert words in error


def test_an_error_in_a_template_that_file_read_names_that_file(folder):
    (folder / "a.vars").unlink()
    broken = write(folder / "texts/broken.tmpl", "one\n{{ nosuch }}")
    [error] = syntax_errors(ours(folder, job("a", task(template('file("texts/broken.tmpl")')))).tasks)
    assert error.startswith(f"{broken}:2:")


@pytest.mark.parametrize("use", ["", "tgas = [local.x]", "tags = [local.x]\ntgas = []"])
def test_an_undeclared_name_in_a_local_is_listed_once_wherever_the_local_is_used(folder, use):
    (folder / "a.vars").unlink()
    declarations = 'variable "role" { default = "a" }\nlocals {\nx = "a-${var.rol}"\nunused = uuidv4()\n}\n'
    first, *others = ours(folder, declarations + job("a", service("a", use), task())).errors
    assert first.endswith('a.hcl:3: "var.rol" is not declared; did you mean "role"?') and len(others) == bool(use)


def test_a_var_file_is_an_error_beside_a_job_file_that_has_no_variable(folder):
    write(folder / "a.vars", 'role = "primary"')
    [error] = ours(folder, 'locals { role = "replica" }\n' + job("a", service("${local.role}"), task())).errors
    assert 'a.vars:1: unknown variable "role"; declare it first' in error


@pytest.mark.parametrize("written", ["{}", "'{}'", '"a" "{}"', '"${{{}}}"', '"%{{{}}}"', '"{}" + 1'])
def test_a_mistake_in_a_var_file_does_not_quote_the_value(folder, written):
    write(folder / "a.vars", "\npassword = " + written.format("hunter2"))
    [error] = ours(folder, 'variable "password" {}\n' + job("a", task(template("var.password")))).errors
    assert "a.vars:2: " in error and "double quotes" in error and "hunter2" not in error


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_var_file_may_have_any_line_ends_and_a_byte_order_mark(folder, end):
    write(folder / "a.vars", "\ufeff# A comment.\nv = <<E\ngiven\nE".replace("\n", end))
    [declared] = ours(folder, 'variables { v = "default" }\n' + job("a", task(template("var.v")))).tasks
    assert declared.templates[0].data == "given\n"


def test_a_key_that_cannot_be_evaluated_hides_no_other_error(folder):
    (folder / "a.vars").unlink()
    parts = "update = { (uuidv4()) = 1 }", service("a", "meta = { (var.key) = 1 }", "tgas = []"), task()
    key, typo = ours(folder, job("a", *parts)).errors
    assert '"var.key" is not declared' in key and "tgas" in typo
