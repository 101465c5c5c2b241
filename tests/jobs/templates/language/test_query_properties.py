"""Fuzzes the query parser. The seed is fixed; set FUZZ_EXAMPLES for a longer run."""

import os
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from reconciler.clients.templates.query import Kind
from reconciler.jobs.templates.language.query import MAX_LENGTH, FunctionError, parse

UNPARSED = {Kind.SOURCE, Kind.FILE, Kind.DATACENTERS, Kind.REACHABLE_DATACENTERS, Kind.CA_ROOTS}
KINDS = st.sampled_from([kind for kind in Kind if kind not in UNPARSED])
PIECES = [*"@?~|,./=&*:%# \n\x00\udc80\u00e9", "..", "//", "a", "web", "ns", "peer", "any", "passing", "dc1"]
PATHS = st.lists(st.sampled_from(["", ".", "..", "a", "%2e%2e", "b@dc1"]), max_size=5).map("/".join)
TEXTS = PATHS | st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=30)
WORD = st.text("abXY09_-", min_size=1, max_size=8)
DOTTED = st.lists(WORD, min_size=1, max_size=3).map(".".join)
SEGMENT = st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="@?/"), min_size=1, max_size=6)
STATUSES = st.lists(st.sampled_from(["any", "passing", "warning", "critical", "maintenance"]), max_size=3)


def fuzz(*strategies):
    examples = int(os.environ.get("FUZZ_EXAMPLES", "200"))
    limits = settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    return lambda test: seed(7)(limits(given(*strategies)(test)))


def optional(mark, text):
    return mark + text if text else ""


@fuzz(KINDS, TEXTS)
def test_any_text_is_refused_or_stays_inside_its_endpoint(kind, text):
    try:
        query = parse(kind, text, "default").query
    except FunctionError:
        return
    path = quote(query.name)
    assert not {".", ".."} & set(path.split("/"))
    assert "//" not in path and not path.startswith("/")
    assert path or kind not in {Kind.KEY, Kind.SERVICE, Kind.CONNECT, Kind.NOMAD_SERVICE, Kind.NOMAD_VAR}
    allowed = (
        {"namespace", "region"} if kind.asks_nomad else {"dc", "near", "ns", "partition", "peer", "sameness-group"}
    )
    assert dict(query.parameters).keys() <= allowed or kind is Kind.SECRET  # Each secrets engine has its own.
    assert str(query).isprintable()


@fuzz(st.just("") | DOTTED, WORD, st.just("") | WORD, st.just("") | DOTTED, st.just("") | DOTTED, STATUSES)
def test_a_service_query_gives_back_its_parts(tag, name, ns, dc, near, statuses):
    text = (tag and f"{tag}.") + name + optional("?ns=", ns) + optional("@", dc) + optional("~", near)
    selection = parse(Kind.SERVICE, text + optional("|", ",".join(statuses)))
    assert (selection.tag, selection.query.name) == (tag, name)
    assert dict(selection.query.parameters) == {k: v for k, v in {"ns": ns, "dc": dc, "near": near}.items() if v}
    assert selection.statuses == set(statuses or ["passing"])
    assert selection.query == parse(Kind.SERVICE, text.removeprefix(tag and f"{tag}.")).query


@fuzz(st.lists(SEGMENT.filter(lambda s: s not in {".", ".."}), min_size=1, max_size=4), st.just("") | DOTTED)
def test_a_key_keeps_every_character_however_its_slashes_are_written(segments, dc):
    query = parse(Kind.KEY, "/".join(segments) + optional("@", dc)).query
    assert (query.name, dict(query.parameters).get("dc", "")) == ("/".join(segments), dc)
    assert query == parse(Kind.KEY, "/" + "//".join(segments) + optional("@", dc)).query


@fuzz(st.lists(DOTTED, min_size=1, max_size=3).map("/".join), st.just("") | WORD, st.just("") | WORD)
def test_a_variable_is_in_the_tasks_namespace_unless_it_names_one(path, namespace, region):
    query = parse(Kind.NOMAD_VAR, path + optional("@", namespace and namespace + optional(".", region)), "own").query
    assert query.name == path
    assert dict(query.parameters) == {"namespace": namespace or "own"} | (
        {"region": region} if namespace and region else {}
    )


def test_a_query_past_the_limit_is_refused():
    with pytest.raises(FunctionError, match="at most"):
        parse(Kind.SERVICE, "a." * MAX_LENGTH)
