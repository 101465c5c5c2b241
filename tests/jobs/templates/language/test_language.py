"""What the language refuses, and what it says. The table in test_conformance.py has what it accepts."""

import asyncio
import base64
import re

import pytest

from reconciler.clients.templates.query import Kind, Query
from reconciler.jobs.templates.language.data_functions import TemplateInputs
from reconciler.jobs.templates.language.interpreter import Interpreter
from reconciler.jobs.templates.language.source import TemplateError, TemplateSource
from reconciler.jobs.templates.render.worker_pool import LimitExceeded, WorkerPool

SECRET = "hunter2-do-not-log"
ANSWERS = {
    Query(Kind.KEY, "secret"): {"Key": "secret", "Value": base64.b64encode(SECRET.encode()).decode()},
    Query(Kind.KEY, "gone"): None,
    Query(Kind.TREE, "gone"): None,
    Query(Kind.NODE, "gone"): None,
    Query(Kind.NOMAD_VAR, "v"): {"Path": "v", "Items": {"a": "b"}},
    Query(Kind.NODES): [{"Node": "n", "Address": "192.0.2.1", "Meta": {"a": "b"}}],
}
INTERPRETER = Interpreter()


def fault(text, **options):
    with pytest.raises(TemplateError) as raised:
        INTERPRETER.render(TemplateSource(text, "/t.tmpl", **options), TemplateInputs(ANSWERS))
    return str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb {{ if }}", "/t.tmpl:2:9: missing value"),
        ('\u00e9{{ scratch.Set "a" 1 }}{{ nope }}', "/t.tmpl:1:28: the function nope is not supported"),
        ("{{ range nodes }}\n", "/t.tmpl:2:1: unexpected end of file"),
        ('\n{{ pkiCert "a" }}', "/t.tmpl:2:4: the function pkiCert is not supported: it writes to Vault"),
        ('{{ if false }}{{ plugin "sh" }}{{ end }}', "the function plugin is not supported"),
        ('{{ writeToFile "/x" "" "" "0644" "a" }}', "the function writeToFile is not supported"),
        ('x\n  {{ key "gone" }}', "/t.tmpl:2:6: key: key 'gone' does not exist; create it, or use keyOrDefault"),
        ('{{ safeLs "gone" }}', "there is nothing under 'gone'"),
        ("{{ range nodes }}{{ .Adress }}{{ end }}", "t.tmpl:1:21: Node has no field Adress; it has ID, Node, Address"),
        ('{{ service "a b" }}', "service: the query is not of the form tag.name@datacenter~near|status"),
        ('{{ service "a|pasing" }}', "one or more of any, passing"),
        ('{{ key "../agent/self" }}', "cannot hold . or .."),
        ("{{ key 1 }}", "expected str, got int"),
        ("{{ key }}", "wrong number of args for key"),
        ('{{ file "relative" }}', "must be absolute"),
        ('{{ mustEnv "UNSET" }}', "UNSET is empty"),
        ('{{ (parseJSON "{}").a.b }}', "there is no a, so it has no field b"),
        ('{{ parseYAML "a: 1\\nb: [" }}', "parseYAML: the text is not YAML at its line"),
        ('{{ parseYAML "&a [*a]" }}', "parseYAML failed on its arguments"),
        ("{{ nodes | toYAML }}", "toYAML: only maps, lists and plain values"),
        ('{{ toYAML "\\xff" }}', "toYAML: a text is not UTF-8"),
        ("{{ index nodes 0 | toTOML }}", "toTOML: only maps, lists and plain values"),
        ('{{ parseJSON `{"a":[null]}` | toTOML }}', "TOML has no null"),
        ('{{ sockaddr "GetPrivateIp" }}', "sockaddr: the query is not valid; its functions are GetAllInterfaces"),
        ('{{ sockaddr `GetAllInterfaces | math "address" "+1"` }}', "sockaddr: the query is not valid"),
        ('{{ sockaddr `GetAllInterfaces | include "name" "("` }}', "sockaddr: the query is not valid"),
        ('{{ sockaddr `GetAllInterfaces | include "rfc" "919"` }}', "sockaddr: rfc takes only 1918"),
        ('{{ sockaddr "GetAllInterfaces" }}', "sockaddr: end the query with attr or join"),
        ("{{ divide 0 1 }}", "division by zero"),
        ("", "the template is empty"),
        ("\n", "the template is empty"),
        ("ok\ncaf\udce9", "/t.tmpl:2:4: this is not UTF-8"),
        pytest.param("{{ " + "1" * 5000 + " }}", "a number in it has too many digits", id="long-number"),
        pytest.param("x" * (2**20 + 1), "at most 1 MiB", id="too-long"),
        ('{{ range loop 99 }}{{ sprig_repeat 999999 "x" }}{{ end }}', "the output is over 16 MiB"),
        ('{{ range loop 10001 }}{{ keyExists (print "k" .) }}{{ end }}', "at most 10000 things"),
        ('{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}', "too deeply"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, message):
    assert message in fault(text)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("nodes", "a Node cannot be printed here; print its fields, or use toJSON"),
        ("sprig_toString nodes", "a Node cannot be printed here"),
        ('printf "%+v" (index nodes 0)', "a Node cannot be printed here"),
        ('printf "%T" nodes', "the Go type of this list, map or record is not known"),
        ('sprig_typeOf (sprig_split "," "a")', "the Go type of this list, map or record is not known"),
        ('printf "%#v" nodes', "the Go type of this list, map or record is not known"),
        ('printf "% x" "ab"', "printf does not support this verb"),
        ('printf "%#g" 2.5', "printf does not support this verb"),
        ('printf "%q" "\\xff"', "printf does not support this verb"),
        ('toUpper "a\\xff"', "toUpper: the text or the result is not whole UTF-8"),
        ('sprig_substr 0 1 "\u00fc"', "sprig_substr: the text or the result is not whole UTF-8"),
        ('sprig_b64dec "/w=="', "slice and base64Decode take any"),
        ('parseJSON `"\\udc80"`', "a string in the JSON is not UTF-8"),
        ('(node "gone").Node', "the value is nil; test it with `if` or `with` first"),
        ('(node "gone").Node.Address', "there is no Node, so it has no field Address"),
        ("eq (index nodes 0) (index nodes 0)", "these types cannot be compared"),
        ('parseYAML "{1: a, true: b}"', "cannot share a map; quote them"),
        ("sprig_ago (index nodes 0)", "it cannot take a record's time"),
        ('html (node "gone").Node', "test it with `if` or `with` first"),
        ('urlquery (node "gone").Node', "test it with `if` or `with` first"),
        ('js (node "gone").Node', "test it with `if` or `with` first"),
        ('printf "%s" (node "gone").Node', "test it with `if` or `with` first"),
        ('printf "%T" (node "gone").Node', "is not known; use sprig_kindOf"),
        ('sprig_typeOf (tree "gone")', "is not known; use sprig_kindOf"),
        ("sprig_typeOf (sprig_until 2)", "is not known; use sprig_kindOf"),
        ("sprig_typeOf (loop 2)", "is not known; use sprig_kindOf"),
        ('sprig_typeOf (sprig_semver "1.2.3")', "is not known; use sprig_kindOf"),
        ('sprig_typeOf (nomadVar "v").ItemsMap', "is not known; use sprig_kindOf"),
        ('sprig_typeOf (nomadVar "v").Metadata.CreateTime', "is not known; use sprig_kindOf"),
        ('sprig_list (nomadVar "v")', "take its .ItemsMap"),
        ('print (sprig_dict "a" (nomadVar "v"))', "take its .ItemsMap"),
        ('sprig_fromJson "\\"\\xff\\""', "is not UTF-8; store it as base64"),
        ('sprig_mustFromJson `"\\ud800"`', "is not UTF-8; store it as base64"),
        ('sprig_toJson (parseYAML "a: 1")', "use toYAML"),
        ('sprig_toPrettyJson (parseYAML "- a: 1")', "use toYAML"),
        ("loop 3", "this kind of value cannot be printed"),
        ('sprig_toDate "2006" "2020"', "this kind of value cannot be printed"),
    ],
)
def test_what_would_differ_from_nomads_text_is_an_error(action, message):
    assert re.fullmatch(rf"/t.tmpl:1:\d+: .*{re.escape(message)}.*", fault(f"{{{{ {action} }}}}"))


def test_an_inline_templates_lines_are_those_of_its_job_file():
    assert fault("a\n{{ end }}", first_line=12).startswith("/t.tmpl:13:")


@pytest.mark.parametrize(
    "text", ['{{ (parseJSON "{}").no }}', "{{ range nodes }}{{ .Meta.no }}{{ end }}", "{{ .no.a }}"]
)
def test_error_on_missing_key_makes_a_missing_map_key_an_error(text):
    assert INTERPRETER.render(TemplateSource(text, "t"), TemplateInputs(ANSWERS)) in {b"", b"<no value>"}
    assert "missing key 'no'" in fault(text, error_on_missing_key=True)


@pytest.mark.parametrize(
    "text",
    [
        '{{ $s := "a" }}{{ $s.upper }}',
        '{{ $s := "a" }}{{ $s.__class__ }}',
        '{{ (split "," "a").clear }}',
        "{{ (index nodes 0).fields }}",
        "{{ (index nodes 0).__dict__ }}",
        "{{ scratch.record }}",
        "{{ scratch.Get.__self__ }}",
        "{{ (loop 3).start }}",
        '{{ sockaddr "(index . 0).address" }}',
        '{{ parseYAML "!!python/name:os.getpid" | call }}',
        "{{ call scratch.Get 1 }}",
        '{{ sprig_env "HOME" }}',
        '{{ sprig_getHostByName "localhost" }}',
    ],
)
def test_a_template_cannot_reach_python(text):
    assert fault(text).startswith("/t.tmpl:1:")


def test_a_maps_python_methods_are_only_missing_keys():
    text = '{{ (parseJSON "{}").clear }}|{{ (index nodes 0).Meta.items }}|{{ (index nodes 0).Meta.zero }}'
    assert INTERPRETER.render(TemplateSource(text, "t"), TemplateInputs(ANSWERS)) == b"<no value>||"


def test_no_function_quotes_a_value_in_its_error():
    secret = '(key "secret")'
    shapes = [secret, f"{secret} {secret}", f"1 {secret}", f'(print "(" {secret}) {secret} {secret}']
    # These name what they were asked for, which is the point of their errors.
    names = INTERPRETER._functions.keys() - {"mustEnv", "executeTemplate"}
    messages = []
    for text in (f"{{{{ {name} {shape} }}}}" for name in [*names, "lt", "slice"] for shape in shapes):
        try:
            INTERPRETER.render(TemplateSource(text, "t"), TemplateInputs(ANSWERS))
        except TemplateError as error:
            messages.append(str(error))
    assert len(messages) > 500
    assert not [message for message in messages if "hunter2" in message]


def test_a_template_that_eats_memory_is_stopped_and_the_next_one_renders():
    async def run():
        renderer = WorkerPool()
        try:
            with pytest.raises(LimitExceeded, match="more than 512 MiB"):
                doubling = '{{ $s := "x" }}{{ range loop 31 }}{{ $s = print $s $s }}{{ end }}'
                await renderer.run(TemplateSource(doubling, "t"), TemplateInputs())
            return await renderer.run(TemplateSource("{{ add 1 1 }}", "t"), TemplateInputs())
        finally:
            await renderer.close()

    assert asyncio.run(run()).output == b"2"


@pytest.mark.full
def test_a_template_near_the_largest_size_renders_after_each_edit_or_is_refused_for_its_size():
    async def run(*texts):
        renderer = WorkerPool()
        try:
            return [await renderer.run(TemplateSource(text, "t"), TemplateInputs()) for text in texts]
        finally:
            await renderer.close()

    line, dense = "server{{ add 1 1 }}\n", "{{1}}" * 200_000
    *edits, refused = asyncio.run(run(*(edit + line * 49_500 for edit in "xyz"), dense))
    assert [reply.output.replace(b"server2\n" * 49_500, b"") for reply in edits] == [b"x", b"y", b"z"]
    assert "a template is at most 500,000 words" in refused.problem
