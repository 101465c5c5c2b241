import codecs

import pytest

from reconciler.config.loading import load_settings
from reconciler.model.errors import ConfigError

EXAMPLE = """\
dry_run  = true
interval = "1m30s"
listen   = "[::1]:9000"
exclude  = { services = ["legacy-*"], nodes = [] }

[consul]
address    = "https://127.0.0.1:8501"
token_file = "/etc/consul.token"

[nomad]
tls_server_name = "client.global.nomad"
addresses = [
  "https://127.0.0.1:4646",
  { url = "https://nomad.service.consul:4646", tls_server_name = "server.global.nomad" },
]
"""


@pytest.fixture
def load(tmp_path):
    def load(content=EXAMPLE, env=None, **flags):
        file = tmp_path / "config.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(file, flags, env or {})

    return load


def test_a_slip_in_a_variable_is_refused_and_another_program_s_variable_is_not(load):
    with pytest.raises(ConfigError, match="did you mean CONSUL_RECONCILER_DRY_RUN"):
        load("", {"CONSUL_RECONCILER_DRYRUN": "true"})
    assert load(env={f"CONSUL_RECONCILER_{name}": "1" for name in ("PORT", "SERVICE_HOST", "VERSION")}).dry_run


def test_the_file_is_read(load):
    settings = load()
    assert (settings.dry_run, settings.interval, settings.listen) == (True, 90, ("::1", 9000))
    assert not settings.policy.covers("any", "legacy-db")
    assert [e.tls_server_name for e in settings.nomad.endpoints] == ["client.global.nomad", "server.global.nomad"]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + EXAMPLE.encode(),
        EXAMPLE.replace("\n", "\r\n").encode(),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.rstrip().encode(),
    ],
    ids=["BOM", "CRLF", "UTF-16", "no last newline"],
)
def test_the_file_means_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load()


def test_a_flag_beats_the_environment_which_beats_the_file(load):
    env = {"CONSUL_RECONCILER_INTERVAL": "5s", "NOMAD_ADDR": "http://nomad:4646", "CONSUL_HTTP_TOKEN": "from-env"}
    settings = load(env=env, dry_run=None)
    assert (settings.interval, settings.dry_run) == (5, True)
    assert [endpoint.url for endpoint in settings.nomad.endpoints] == ["http://nomad:4646"]
    assert (settings.consul.token.get_secret_value(), settings.consul.token_file) == ("from-env", None)
    assert load(env=env, interval="2s").interval == 2


@pytest.mark.parametrize(
    ("env", "url"),
    [
        ({}, "http://127.0.0.1:8500"),
        ({"CONSUL_HTTP_ADDR": "consul:8501", "CONSUL_HTTP_SSL": "true"}, "https://consul:8501"),
        ({"CONSUL_HTTP_ADDR": "http://consul:8501/", "CONSUL_HTTP_SSL": "1"}, "https://consul:8501"),
        ({"CONSUL_HTTP_ADDR": "unix:///run/consul.sock", "CONSUL_NAMESPACE": "default"}, "unix:///run/consul.sock"),
    ],
)
def test_consuls_address_is_read_as_its_own_cli_reads_it(load, env, url):
    assert load("", env).consul.endpoints[0].url == url


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\ndryrun = true", "config.toml:2: unknown setting 'dryrun'; did you mean 'dry_run'?"),
        ("[consul]\nca_file = 'a'\ndry_run = true", "config.toml:3: unknown setting 'consul.dry_run'; move it to"),
        ("[consul]\ntoken_file = 'a'\n[nomad]\ntoken_file = 3", "config.toml:4: nomad.token_file: write a path"),
        ("# grace = 1\ngrace = 30", "config.toml:2: grace: '30' is not a duration; write a number with a unit"),
        ("interval = '0'", "config.toml:1: interval: Input should be greater than 0"),
        ("exclude = { services = 'web' }", "config.toml:1: exclude.services: write a list"),
        ("dry_run = true\nlisten = 127.0.0.1:80", "config.toml:2: not valid TOML"),
        ("[nomad]\naddresses = ['ftp://x']", "config.toml:2: nomad.addresses.url: not an address"),
        ("[consul]\naddress = 'http://http://['", "config.toml:2: consul.address: not an address"),
        (b"a = 1\n# caf\xe9", "config.toml: line 2 is not UTF-8"),
        ("#" * 2_000_000, "larger than 1024 KiB"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_its_line_and_the_fix(load, content, message):
    with pytest.raises(ConfigError) as refusal:
        load(content)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", ["CONSUL_NAMESPACE", "CONSUL_PARTITION"])
def test_another_namespace_or_partition_is_refused(load, name):
    with pytest.raises(ConfigError, match=f"{name}: 'team' is not supported"):
        load("", {name: "team"})


def test_every_mistake_is_named_in_the_order_of_the_file(load):
    with pytest.raises(ConfigError) as refusal:
        load("dryrun = true\ninterval = 30\nscope = 'fleet'")
    assert [line.split(":")[1] for line in str(refusal.value).splitlines()] == ["1", "2", "3"]


@pytest.mark.parametrize("name", ["CONSUL_HTTP_TOKEN_FILE", "NOMAD_TOKEN_FILE"])
def test_a_token_in_place_of_its_file_is_refused_and_not_repeated(load, name):
    with pytest.raises(ConfigError, match=f"{name}: this looks like a token") as refusal:
        load("", {name: "5f3c9a1e-0000-4000-8000-0123456789ab"})
    assert "5f3c9a1e" not in str(refusal.value)


def test_a_password_in_an_address_is_refused_and_not_repeated(load):
    with pytest.raises(ConfigError, match="use CONSUL_HTTP_AUTH") as refusal:
        load("", {"CONSUL_HTTP_ADDR": "http://me:hunter2@consul"})
    assert "hunter2" not in str(refusal.value)
