"""`apply`, on real Nomad with ACLs and the shipped policies."""

import secrets
import stat
import subprocess

import pytest

from reconciler.sandbox.api import ApiError
from tests.jobs.apply.edited_job import SIGNAL, client_tokens
from tests.jobs.templates.declaring import put_variable, reports, text_of
from tests.support.wait import consistently, eventually

pytestmark = pytest.mark.usefixtures("daemon")


def test_an_edit_is_shown_applied_rolled_back_and_handed_back_with_no_new_allocation(app):
    app.run("one", count=2)
    before = app.ids

    dry = app.apply("two", "--dry-run")
    assert dry.code == 3 and "-one\n+two" in dry.stdout and dry.stdout.count("the job's text") == 2
    assert "is not validated" in dry.stderr and "reconciler_validate_app_conf" in dry.stderr
    declined = app.operator.apply(app.file, stdin="n\n")
    assert declined.code == 1 and "nothing was changed" in declined.stderr and app.records() == []

    applied = app.operator.apply(app.file, stdin="y\n")
    assert applied.code == 0 and all(f"{each[:8]} on host1: has the edit" in applied.stdout for each in app.ids)
    app.has_read("two")
    assert app.reads() == [["one", "two"]] * 2
    again = app.applies(None, "--dry-run", "--json").json
    assert (again["outcome"], again["changes"]) == ("unchanged", [])

    assert "-two\n+one" in app.applies("one").stdout
    app.has_read("one")
    assert app.applies("three", "--yes", "--json").json["outcome"] == "applied"
    app.has_read("three")
    app.applies(None, "--remove", "--yes")
    app.settle()
    app.has_read("one")
    assert app.reads() == [["one", "two", "one", "three", "one"]] * 2
    assert app.ids == before and app.records() == []
    assert app.box.nomad.api.get(f"/v1/job/{app.name}")["Version"] == 0


@pytest.mark.full
def test_it_reads_variables_var_files_and_included_files_as_nomad_does(app, tmp_path):
    (included := tmp_path / "text").write_text("a")
    (var_file := tmp_path / "prod.vars").write_bytes(b'second = "b"\r\n')
    top = "\n".join(f'variable "{name}" {{ default = "" }}' for name in ("first", "second", "third"))
    app.run(top=top, origin=f'data = "${{file("{included}")}}${{var.first}}${{var.second}}${{var.third}}"')
    included.write_text("A")
    flags = ["--yes", "-var", "first=x=y", f"-var-file={var_file}"]
    assert app.operator.apply(app.file, *flags, env={"NOMAD_VAR_third": "c"}).code == 0
    assert app.reads() == [["a", "Ax=ybc"]]


@pytest.mark.full
def test_what_cannot_be_changed_in_place_changes_nothing_and_says_what_to_do(app, tmp_path):
    data = app.set_data("0")
    app.run(f"one {data}", once="false")

    def refused(result, code, *words):
        assert result.code == code and all(word in result.stderr for word in words), result
        assert app.records() == [] and app.reads() == [["one 0"]]

    refused(app.apply(f"two {data}"), 1, "g/t/local/app.conf: Nomad would write", "add once = true", "nomad job run")
    refused(app.apply(in_task='env { PASSWORD = "hunter2" }'), 1, "g/t/Env[PASSWORD]", "use `nomad job run`")
    assert "hunter2" not in str(app.apply(None, "--dry-run"))
    refused(app.apply(in_task="", count=2), 1, "g/Count", "-preserve-counts")
    assert app.applies(f"one {data}", "--yes", "-preserve-counts").stdout.endswith("a daemon must follow.\n")
    refused(app.apply(count=1, block=f'{SIGNAL}\nperms = "600"'), 1, "g/t/Template")
    refused(app.apply(block="nonsense = true"), 2, f"{app.file.name}:", "nonsense")
    refused(app.operator.apply(tmp_path / "missing.hcl", "--yes"), 2, "missing.hcl: there is no such file")
    refused(app.operator.apply(app.file, "--yes", env={"PATH": str(tmp_path)}), 2, "put that on PATH")
    refused(app.operator.apply(app.file, "--json"), 2, "add --yes")


def test_a_typo_a_text_that_is_too_long_and_a_job_that_does_not_run_are_refused(app):
    assert "does not run" in app.apply("one").stderr
    app.run("one")
    typo = app.apply("two\n{{ if }}")
    assert typo.code == 2 and "g/t/local/app.conf:2:" in typo.stderr
    assert "a Nomad variable holds at most 64 KiB" in app.apply(secrets.token_hex(60_000)).stderr
    assert "only Nomad can run the function file" in app.apply('{{ file "/etc/hostname" }}').stderr
    assert app.records() == [] and app.reads() == [["one"]]


@pytest.mark.full
def test_a_second_person_sees_the_first_ones_edit_and_cannot_replace_it_unseen(app, tmp_path):
    app.run("one")
    app.write("theirs")
    theirs = app.file.rename(tmp_path / "theirs.hcl")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with app.operator.cli.popen("apply", theirs, **pipes) as asking:
        while not asking.stdout.readline().startswith("ALLOCATION"):
            assert asking.poll() is None
        app.applies("mine")
        assert "has published an edit meanwhile" in asking.communicate("y\n", 60)[1]
    shown = app.operator.apply(theirs, "--dry-run").stdout
    assert "The last edit is" in shown and "-mine\n+theirs" in shown and app.reads() == [["one", "mine"]]


def test_nomads_job_wins_after_a_run_and_after_a_revert(app, daemon):
    app.run("one")
    app.applies("two")
    app.run("three")
    eventually(lambda: "the job's text" in (dry := app.apply(None, "--dry-run")).stdout and dry.code == 0)
    consistently(lambda: app.reads() == [["three"]], "Nomad's text", seconds=1.5)

    app.operator.nomad("job", "revert", "-detach", app.name, 0)
    app.settle()
    consistently(lambda: app.reads() == [["one"]], "the text of the reverted job", seconds=2)
    assert "-one\n+four" in app.applies("four").stdout
    reports(daemon)


@pytest.mark.full
def test_a_new_allocation_gets_the_edit_with_the_mode_of_its_own_block_and_a_moved_block_gets_none(app):
    app.run("one")
    app.applies("two")
    app.run("one", block=f'{SIGNAL}\nperms = "640"')
    app.has_read("two")
    assert stat.S_IMODE(app.path(app.ids[0]).stat().st_mode) == 0o640

    app.run(destination="local/moved.conf", command='"echo up >local/read; exec sleep 600"')
    files = [app.path(app.ids[0], f"local/{name}.conf") for name in ("app", "moved")]
    consistently(lambda: list(map(text_of, files)) == [None, "one"], "Nomad's files", seconds=2)


@pytest.mark.full
def test_a_once_block_follows_its_data_only_after_apply_and_also_after_an_edit_that_fails(app, daemon):
    data = app.set_data("0")
    app.run(f"one {data}")
    app.set_data("1")
    consistently(lambda: app.reads() == [["one 0"]], "a job that was never applied", seconds=1)
    assert "despite once = true: g/t/local/app.conf" in app.applies().stdout
    app.set_data("2")
    app.has_read("one 2")

    app.applies(f"two {data}")
    failed = app.apply(f'three {data} {{{{ nomadVar "nomad/jobs/{app.name}/g" }}}}')
    assert failed.code == 1 and "the edit was taken back" in failed.stderr and "does not exist" in failed.stderr
    reports(daemon, "was taken back")
    put_variable(app.box, f"nomad/jobs/{app.name}/g", late="x")
    app.set_data("3")
    app.has_read("two 3")
    assert not any("three" in read for read in app.reads()[0])
    app.applies(f"two {data}")
    reports(daemon)


@pytest.mark.full
def test_validate_from_the_tasks_meta_runs_in_its_folder_and_keeps_a_bad_text_from_every_task(app, daemon):
    allowed = 'template {\ndestination = "local/allowed"\ndata = "one\\ntwo"\n}'
    app.run("one", count=2, in_task=f'{allowed}\nmeta {{ reconciler_validate_app_conf = "grep -qxf local/allowed" }}')
    assert app.applies("two").stderr == ""
    refused = app.apply("other")
    assert refused.code == 1 and "validate refused the new text: grep exited with 1" in refused.stderr
    assert app.reads() == [["one", "two"]] * 2
    assert {path.name for each in app.ids for path in app.path(each).parent.glob(".*")} == {".app.conf.refused"}
    app.operator.nomad(*refused.stderr.split("`")[1].split()[1:])
    app.applies(None, "--remove", "--yes")
    reports(daemon)


def test_a_template_reads_only_the_variables_that_nomad_gives_its_task(app, daemon):
    put_variable(app.box, "nomad/jobs/another", password="theirs")
    app.set_data("mine")
    listing = "{{ range nomadVarList }}{{ .Path }}={{ with nomadVar .Path }}{{ .value }}{{ end }} {{ end }}"
    app.run(listing)
    [[nomads]] = app.reads()
    assert nomads == f"nomad/jobs/{app.name}=mine "
    app.applies(f"edited {listing}")
    app.has_read(f"edited {nomads}")
    assert app.reads() == [[nomads, f"edited {nomads}"]]

    refused = app.apply('{{ with nomadVar "nomad/jobs/another" }}{{ .password }}{{ end }}')
    assert refused.code == 1 and "may read only its own variables" in refused.stderr
    assert "theirs" not in str(app.reads())
    app.applies(None, "--remove", "--yes")
    reports(daemon)


@pytest.mark.full
def test_with_its_identity_in_a_file_a_task_has_what_a_policy_grants_it(app):
    put_variable(app.box, "shared/colour", value="blue")
    rules = 'namespace "default" { variables { path "shared/*" { capabilities = ["read"] } } }'
    grant = {"Name": app.name, "Rules": rules, "JobACL": {"Namespace": "default", "JobID": app.name}}
    app.box.nomad.api.put(f"/v1/acl/policy/{app.name}", grant)
    app.run("one", in_task="identity { file = true }")
    app.applies('{{ with nomadVar "shared/colour" }}{{ .value }}{{ end }}')
    put_variable(app.box, "shared/colour", value="red")
    app.has_read("red")


def test_a_clients_token_cannot_publish_an_edit(box):
    as_client = box.nomad.api.using(client_tokens(box)["NOMAD_TOKEN"])
    with pytest.raises(ApiError, match="Permission denied"):
        as_client.put("/v1/var/consul-reconciler/edits/any", {"Items": {"json": "{}"}})
