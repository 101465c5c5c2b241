"""Seeded fuzzing of the small parsers. FUZZ_EXAMPLES=100000 makes it a long run."""

import os
import posixpath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.config.loading import VARIABLES, load_settings
from reconciler.model.address import Address, parse_address
from reconciler.model.duration import format_duration, parse_duration
from reconciler.model.entry import Owner, addressable, owner_of
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.environment import interpolate

seeded = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "200")), derandomize=True, deadline=None)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=8).map("".join)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1m30s", 90), ("200ms", 0.2), ("0", 0), ("1.5h", 5400)])
def test_durations_are_gos(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "30", "5 s", "1d", "-1s", "s", "1s ", "1e3s", "\u0663s", "9" * 30 + "h"])
def test_what_is_not_a_duration_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="as in 200ms, 1m30s or 24h"):
        parse_duration(text)


@seeded
@given(made_of("0", "1", "99", ".", "h", "m", "s", "ms", "-"))
def test_any_text_is_a_duration_that_can_be_written_again_or_is_refused(text):
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        assert "not a duration" in str(error)
    else:
        assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=0.051)


@seeded
@given(st.uuids(), st.text())
def test_an_allocations_id_is_found_whatever_follows_it(allocation, rest):
    assert owner_of(f"_nomad-task-{allocation}-{rest}") == (Owner.ALLOCATION, str(allocation))


@seeded
@given(made_of("_nomad-task-", "0a1b2c3d", "-", "-abcd", "-0123456789ab", "\n"))
def test_an_allocation_is_only_ever_read_from_its_own_place(text):
    _, allocation = owner_of(text)
    assert allocation is None or text.startswith(f"_nomad-task-{allocation}-")


@seeded
@given(made_of("/", ".", "..", "a"))
def test_an_addressable_id_survives_the_cleaning_of_its_path(text):
    path = f"/deregister/{text}"
    assert addressable(text) == (bool(text) and posixpath.normpath(path) == path.removesuffix("/") and text != "/")


@seeded
@given(st.ip_addresses().map(str), st.integers(0, 65535))
def test_an_address_is_read_as_it_was_written(host, port):
    assert parse_address(str(Address(host, port))) == (host, port)


@seeded
@given(made_of("[", "]", ":", "::1", "80", "99999", "host"))
def test_any_text_is_an_address_that_can_be_written_again_or_is_none(text):
    address = parse_address(text)
    assert address is None or parse_address(str(address)) == address


@seeded
@given(made_of("${", "}", "$", "A", "B"))
def test_interpolation_is_one_pass_and_leaves_unknown_names(text):
    assert interpolate(text, {"A": "${B}\\1"}) == text.replace("${A}", "${B}\\1")


@seeded
@given(st.sampled_from(sorted(VARIABLES)), made_of("http://", "https://", "unix://", "[", "]", ":", "/", "@", "1", "a"))
def test_any_variable_gives_settings_with_usable_addresses_or_an_error_that_names_it(name, value):
    try:
        loaded = load_settings(None, {}, {name: value, "CONSUL_RECONCILER_CONFIG": os.devnull})
    except ConfigError as error:
        assert str(error).startswith(name) or "cert_file" in str(error)
    else:
        assert all(endpoint.origin for endpoint in (*loaded.consul.endpoints, *loaded.nomad.endpoints))
