"""Nomad embeds consul-template. One of its tasks gets every template of the table, and so does `render`."""

from contextlib import closing
from urllib.parse import quote

import pytest

from tests.jobs.templates.declaring import declare, template
from tests.jobs.templates.language.table import CATALOG, KEYS, TABLE, VARIABLES
from tests.support.cli import Cli
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually

OPTIONS = {
    "delimiters": ('{{ kept }} [[ key "app/name" -]] !', {"LeftDelim": "[[", "RightDelim": "]]"}),
    "strict": ('{{ (parseJSON `{"a":1}`).a }} {{ index (parseJSON "{}") "no" }}', {"ErrMissingKey": True}),
}
OUR_NAMES = {"LeftDelim": "left_delimiter", "RightDelim": "right_delimiter", "ErrMissingKey": "error_on_missing_key"}
CASES = {name: (text, {}) for name, text in TABLE.items()} | OPTIONS


@pytest.fixture(scope="module")
def rendered(new_module_sandbox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    # Nomad 1.11 cannot log in to this Consul, so its templates read keys only with ACLs off.
    unconfined = {
        "client": {"template": {"disable_file_sandbox": True, "function_denylist": ["plugin", "writeToFile"]}}
    }
    box = new_module_sandbox(consul_acls=False, nomad_acls=False, client_config=unconfined)
    for key, value in KEYS.items():
        box.consul.api.put(f"/v1/kv/{quote(key)}", value)
    for registration in CATALOG:
        box.consul.api.put("/v1/catalog/register", registration)
    for path, items in VARIABLES.items():
        box.nomad.api.put(f"/v1/var/{path}", {"Items": items})
    registered = [service("api", Provider="nomad", Tags=["rest", "a"]), service("admin", Provider="nomad")]
    box.nomad.submit(job("api", group(services=registered, count=3)))
    eventually(lambda: all(len(box.nomad.api.get(f"/v1/service/{n}")) == 3 for n in ("api", "admin")), "the services")
    (folder / "included").write_text("from a file\n")

    templates = [
        {"EmbeddedTmpl": text, "DestPath": f"local/{name}", "ChangeMode": "noop", **options}
        for name, (text, options) in CASES.items()
    ]
    copy = task(
        command=["/bin/sh", "-c", f"cp -r local {folder}/copy && mv {folder}/copy {folder}/theirs && exec sleep 600"],
        Templates=templates,
        Env={"GREETING": "hello ${NOMAD_META_tier}", "INCLUDED": str(folder / "included")},
    )
    reference = job("reference", group(tasks=[copy], ports=["http", "admin-ui"]), Meta={"tier": "gold"})
    box.nomad.submit(reference)

    def nomad_has_rendered():
        states = [state for a in box.nomad.allocations(reference) for state in (a["TaskStates"] or {}).values()]
        for state in (state for state in states if state["Failed"]):
            pytest.fail(str([event["DisplayMessage"] for event in state["Events"]]))
        return (folder / "theirs").exists()

    eventually(nomad_has_rendered, "Nomad to render the table")

    blocks = []
    for name, (text, options) in CASES.items():
        (folder / f"{name}.tmpl").write_bytes(text.encode())
        ours = {OUR_NAMES[option]: value for option, value in options.items()}
        blocks.append(template(folder / "ours" / name, source=folder / f"{name}.tmpl", **ours))
    jobs = declare(folder / "jobs", "table", "nomad", {"job": "reference", "task": "server"}, *blocks)
    with closing(Cli(box)) as cli:
        return folder, cli("render", "--jobs", jobs)


def test_the_table_is_large_enough_and_renders_without_a_fault(rendered):
    assert len(CASES) >= 60
    assert rendered[1].code == 0, rendered[1].stderr


@pytest.mark.parametrize("name", CASES)
def test_the_output_is_nomads_byte_for_byte(rendered, name):
    folder, _ = rendered
    assert (folder / "ours" / name).read_bytes() == (folder / "theirs" / name).read_bytes()
