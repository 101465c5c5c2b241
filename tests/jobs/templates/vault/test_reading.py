"""What `secret` and `secrets` give on a real Vault, and how the reconciler reaches it."""

import json

import pytest

from tests.doctor.diagnosis import diagnose
from tests.jobs.templates.declaring import template
from tests.support.certificates import make_tls
from tests.support.proxy import Proxy, respond, rewrite

PIN = '{{ with secret "kv/shop" }}{{ .Data.pin }}{{ end }}'


def field(path, name=".Data.data.pin"):
    return f'{{{{ (secret "{path}"){name} }}}}'


@pytest.fixture(scope="module", autouse=True)
def secrets(vault):
    vault.api.put("/v1/kv/shop", {"pin": "1234"})
    vault.api.put(
        "/v1/kv/types", b'{"port": 5432, "big": 12345678901234567890, "zero": 0, "on": true, "l": [1.50, "a"]}'
    )
    for path in ("shop/deep/er", "data", "database", "deleted"):
        vault.put(path, pin=path)
    for version in ("first", "second"):
        vault.put("shop/db", pin=version)
    vault.put("shop/a%20b", pin="spaced")
    vault.api.delete("/v1/secret/data/deleted")
    vault.mount_version_2("team/shop")
    vault.api.put("/v1/team/shop/data/db", {"data": {"pin": "nested"}})


def test_both_versions_of_kv_follow_consul_templates_rules_for_paths(render):
    expected = {
        PIN: "1234",
        field("secret/shop/db"): "second",
        field("secret/data/shop/db"): "second",
        field(" /secret/shop/db/ "): "second",
        field("secret/shop/db?version=1"): "first",
        field("secret/data/shop/db?version=1", ".Data.metadata.version"): "1",
        field("secret/metadata/shop/db", ".Data.current_version"): "2",
        field("secret/data"): "data",
        field("secret/database"): "database",
        field("secret/shop/a b"): "spaced",
        field("secret/shop/a%20b"): "spaced",
        field("team/shop/db"): "nested",
        '{{ or (secret "kv/shop").Data.other "none" }}': "none",
        field("kv/shop", ".LeaseDuration"): "2764800",
        field(
            "kv/types", ".Data | toJSON"
        ): '{"big":12345678901234567890,"l":[1.50,"a"],"on":true,"port":5432,"zero":0}',
        '{{ range $k, $v := (secret "kv/types").Data }}{{ $k }}={{ $v }};{{ end }}': (
            "big=12345678901234567890;l=[1.50 a];on=true;port=5432;zero=0;"
        ),
        '{{ secrets "secret/shop/" }} {{ secrets "secret/metadata/shop" }}': "[a b db deep/] [a b db deep/]",
        '{{ secrets "team/shop" }} {{ secrets "team/shop/metadata" }}': "[db] [db]",
        '{{ secrets "kv" | contains "shop" }} {{ secrets "kv/nothing" }} {{ secrets "secret/nothing" }}': "true [] []",
        '{{ range secrets "team/shop" }}{{ (secret (print "team/shop/" .)).Data.data.pin }}{{ end }}': "nested",
    }
    assert dict(zip(expected, render(*expected), strict=True)) == expected


def fail(render, expected, **env):
    results = dict(zip(expected, render(*expected, **env), strict=True))
    assert {text: got for text, got in results.items() if not (got[:6] == "error:" and expected[text] in got)} == {}


def test_what_cannot_be_read_is_an_error_and_never_empty(render, vault):
    fail(
        render,
        {
            field("kv/nothing"): "secret 'kv/nothing' does not exist",
            field("secret/deleted"): "does not exist",
            field("secret/shop/db?version=9"): "(version 9) does not exist",
            '{{ secrets "unmounted" }}': "Vault answered 404; check the path",
            '{{ secret "kv/written" "pin=1" }}': "makes a write to Vault, which is not supported",
            '{{ secret "kv/../sys/mounts" }}': "cannot hold . or ..",
            '{{ secret "kv/%2e%2e/sys/mounts" }}': "cannot hold . or ..",
            field("auth/token/lookup-self", ".Data.id"): "the reconciler's own token",
        },
    )
    assert "written" not in vault.api.get("/v1/kv", list=True)["data"]["keys"]


@pytest.mark.full
def test_a_refusal_gives_the_rule_that_cures_it(render, vault, name):
    texts = [field("secret/shop/db"), '{{ secrets "secret/shop/deep" }}']
    token = vault.create_token('path "secret/data/other" { capabilities = ["read"] }', policy=name)
    rules = [error.partition("add to its policy: ")[2] for error in render(*texts, VAULT_TOKEN=token)]
    vault.set_policy(name, "\n".join(rules))
    assert render(*texts, VAULT_TOKEN=token) == ["second", "[er]"]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"VAULT_CACERT": None}, "not trusted: unable to get local issuer certificate; set VAULT_CACERT"),
        ({"VAULT_ADDR": "ftp://["}, "VAULT_ADDR: not an address"),
        *(
            pytest.param(*row, marks=pytest.mark.full)
            for row in [
                ({"VAULT_TLS_SERVER_NAME": "other.example"}, "set VAULT_TLS_SERVER_NAME"),
                ({"VAULT_ADDR": None}, "set VAULT_ADDR or vault.address"),
                ({"VAULT_TOKEN": None}, "Vault needs a token, and none is set"),
                ({"VAULT_TOKEN": "hvs.wrong"}, "Vault does not know the token"),
                ({"VAULT_TOKEN_FILE": "/nowhere"}, "token file /nowhere cannot be read"),
                ({"VAULT_TOKEN_FILE": "hvs." + "a" * 24}, "VAULT_TOKEN_FILE: this looks like a token"),
                ({"VAULT_SKIP_VERIFY": "perhaps"}, "VAULT_SKIP_VERIFY: "),
                ({"VAULT_NAMESPACE": "a\nb"}, "VAULT_NAMESPACE: not a namespace"),
                ({"VAULT_CLIENT_KEY": "/key.pem"}, "without its certificate"),
            ]
        ),
    ],
)
def test_a_bad_variable_fails_only_the_templates_that_read_a_secret(render, variables, words):
    secret, other = render(PIN, "{{ datacenters }}", **variables)
    assert secret.startswith("error: ") and words in secret and other == "[dc1]"


def test_mutual_tls_works_from_the_variables_and_each_mistake_names_its_fix(render, vault, tmp_path):
    def mutual(tls):
        return {"VAULT_ADDR": vault.mutual_url, "VAULT_CLIENT_CERT": tls.cert_file, "VAULT_CLIENT_KEY": tls.key_file}

    good, stranger = mutual(vault.client), make_tls(tmp_path / "stranger")
    assert render(PIN, **good) == ["1234"]
    for wrong in ({"VAULT_ADDR": vault.mutual_url}, mutual(stranger)):
        fail(render, {PIN: "present a certificate that its CA signed: VAULT_CLIENT_CERT and VAULT_CLIENT_KEY"}, **wrong)
    fail(render, {PIN: "not a pair"}, **good | {"VAULT_CLIENT_KEY": stranger.key_file})


def test_the_hooks_ignore_vaults_variables(cli):
    bad = {"VAULT_ADDR": "ftp://[", "VAULT_SKIP_VERIFY": "perhaps", "VAULT_CLIENT_KEY": "/x", "VAULT_TOKEN": "a\nb"}
    for hook in ("startup", "shutdown"):
        result = cli(hook, "--no-nomad", "--dry-run", env=bad)
        assert result.code == 0 and "vault" not in result.stderr.lower(), result.stderr


@pytest.mark.full
def test_the_file_can_say_everything_and_a_variable_beats_it(render, vault, configure, tmp_path):
    (token := tmp_path / "token").write_text(f"\ufeff{vault.create_token()}\r\n")
    settings = {"address": f"127.0.0.1:{vault.port}", "token_file": str(token), "ca_file": str(vault.tls.ca_file)}
    configure(*(f"{key} = {json.dumps(value)}" for key, value in settings.items()))
    unset = dict.fromkeys(vault.variables())
    assert render(PIN, **unset) == ["1234"]
    fail(render, {PIN: "does not know the token"}, **unset | {"VAULT_TOKEN": "hvs.wrong"})
    other_ca = unset | {"VAULT_CACERT": make_tls(tmp_path / "other").ca_file}
    fail(render, {PIN: "not trusted"}, **other_ca)
    assert render(PIN, **other_ca, VAULT_SKIP_VERIFY="true") == ["1234"]


@pytest.mark.full
def test_the_namespace_is_sent_and_a_proxys_404_is_no_empty_list(render, vault):
    """Only Vault Enterprise has namespaces, so the proxy stands in for its naming of a mount."""

    def in_namespace(answer):
        return answer | {"data": answer["data"] | {"path": "north/secret/"}}

    with Proxy(vault) as proxy:
        proxy.on("/ui/mounts/secret", rewrite(in_namespace))
        proxy.on(r"/v1/kv\?list", respond(404, "no such page"))
        read, listed = render(
            field("secret/shop/db"), '{{ secrets "kv" }}', VAULT_ADDR=proxy.url, VAULT_NAMESPACE="north"
        )
    assert read == "second" and "Vault answered 404" in listed
    assert {request.headers["X-Vault-Namespace"] for request in proxy.requests} == {"north"}


def test_doctor_gives_the_fix_of_a_sealed_vault(cli, vault, task, tmp_path):
    task.declare(template(tmp_path / "out", data=PIN))
    vault.seal()
    try:
        found = diagnose(cli, "--no-nomad", "--jobs", task.jobs)
    finally:
        vault.unseal()
    assert found.said("warning", "templates").endswith("Vault is sealed; unseal it; the file stays as it is meanwhile")


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_misspelt_field_is_an_error(cli, task, tmp_path, strict):
    task.declare(
        template(tmp_path / "out", data=field("secret/shop/db", ".Data.data.pni"), error_on_missing_key=strict)
    )
    done = cli("render", "--no-nomad", "--jobs", task.jobs)
    assert done.code == 1 and ("pni" if strict else "a field that its secret lacks") in done.stderr
    assert not (tmp_path / "out").exists()


def test_no_mode_is_widened_unless_perms_says_so_and_a_new_file_with_a_secret_is_private(cli, task, tmp_path):
    old, new, wide, plain = (tmp_path / name for name in ("old", "new", "wide", "plain"))
    old.touch(0o600)
    wide.touch(0o600)
    task.declare(
        *(template(path, data=PIN) for path in (old, new)),
        template(wide, data=PIN, perms="0640"),
        template(plain, data="x"),
    )
    assert cli("render", "--no-nomad", "--jobs", task.jobs).code == 0
    assert [path.stat().st_mode & 0o777 for path in (old, new, wide, plain)] == [0o600, 0o600, 0o640, 0o644]


def test_a_dry_run_shows_no_secret_of_the_old_file(cli, task, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    task.declare(template(ours, data=PIN, perms="0644"))
    assert cli("render", "--no-nomad", "--jobs", task.jobs).code == 0
    theirs.touch(0o600)
    theirs.write_text(pin := ours.read_text())
    task.declare(*(template(path, data="no secret") for path in (ours, theirs)))
    dry = cli("render", "--no-nomad", "--jobs", task.jobs, "--dry-run")
    assert dry.code == 3 and dry.stdout.count("the difference is not shown") == 2
    assert pin not in dry.stdout.replace(str(tmp_path), "")


def test_the_copy_that_a_dry_run_validates_is_not_on_the_disk(cli, task, tmp_path):
    note = ["sh", "-c", f'stat --file-system --format=%T "$0" >{tmp_path}/kind']
    task.declare(template(tmp_path / "pin", data=PIN, validate=note))
    cli("render", "--no-nomad", "--jobs", task.jobs, "--dry-run")
    assert (tmp_path / "kind").read_text() == "tmpfs\n"
