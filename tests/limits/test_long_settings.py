"""A setting of 5,000 digits is refused in one short line that says where it is."""

import pytest

from reconciler.config.loading import VARIABLES, load_settings
from reconciler.model.errors import ConfigError

DIGITS = "9" * 5000


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"rate_limit = {DIGITS}", "the number is too large"),
        pytest.param(f"cluster.breaker_nodes = 0x{DIGITS}", "the number is too large", marks=pytest.mark.full),
        pytest.param(f"rate_limit = {DIGITS}.0", "the number is too large", marks=pytest.mark.full),
        pytest.param(f'exclude.services = ["{DIGITS}"]', "the value is too long", marks=pytest.mark.full),
        pytest.param(f"{DIGITS} = 1", "unknown setting", marks=pytest.mark.full),
    ],
    ids=["integer", "hexadecimal", "float", "in a list", "key"],
)
def test_in_the_file(capped, tmp_path, line, words):
    (path := tmp_path / "c.toml").write_text(f"dry_run = true\n{line}\n")
    result = capped("plan", "--config", path)
    [error] = result.stderr.splitlines()
    assert result.code == 2 and error.startswith(f"error: {path}:2: ") and words in error and DIGITS not in error


def test_in_the_environment_and_in_flags(capped):
    flags = ["--grace", "--interval", "--listen", "--state-dir", "--jobs"]
    variables = ["CONSUL_RECONCILER_RATE_LIMIT", "CONSUL_HTTP_ADDR", "NOMAD_ADDR", "NOMAD_REGION"]
    result = capped("run", *(f"{flag}={DIGITS}" for flag in flags), env=dict.fromkeys(variables, DIGITS))
    too_long = "the value is too long; write one of at most 4,096 characters"
    assert result.code == 2
    assert set(result.stderr.splitlines()) == {f"error: {name}: {too_long}" for name in flags + variables}


@pytest.mark.full
@pytest.mark.parametrize("args", [("sync", "--deadline"), ("history", "--limit"), ("history", "--since")], ids=" ".join)
def test_in_a_flag_that_is_no_setting(capped, args):
    result = capped(*args, DIGITS)
    assert result.code == 2 and args[1] in result.stderr


@pytest.mark.parametrize("name", [name for name, key in VARIABLES.items() if key[-1] != "token"])
def test_every_variable_but_the_tokens_has_the_limit(name):
    with pytest.raises(ConfigError, match=f"^{name}: the value is too long"):
        load_settings(None, {}, {"CONSUL_RECONCILER_CONFIG": "/dev/null", name: DIGITS})
