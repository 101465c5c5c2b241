"""What `doctor --jobs` says of job files, templates and identity tokens."""

import json

import pytest

from tests.doctor.diagnosis import diagnose, unique
from tests.jobs.templates.declaring import tokens
from tests.support.policies import policy
from tests.support.sandbox.jobs import group, job, task


@pytest.fixture
def jobs(tmp_path):
    (folder := tmp_path / "jobs").mkdir(0o755)
    return folder


def declare(jobs, *body, driver='driver = "command"\nconfig { running = ["true"] }'):
    lines = ['job "edge" {', 'group "g" {', 'task "t" {', driver, *body, "}", "}", "}", ""]
    (file := jobs / "edge.hcl").write_text("\n".join(lines))
    file.chmod(0o644)


def template(destination, text, more=""):
    return f'template {{\ndestination = "{destination}"\ndata = {json.dumps(text)}\nchange_mode = "noop"\n{more}\n}}'


def test_a_bad_job_file_is_a_fault(cli, jobs):
    declare(jobs, "service { nmae = 1 }")
    diagnose(cli, "--jobs", jobs).expect("fault", "job files", "edge.hcl:", "consul-reconciler validate")


@pytest.mark.full
def test_a_host_with_declared_jobs_needs_write_on_their_names_only(cluster, cli, jobs):
    declare(jobs, 'service { name = "web" }')

    def with_rules(rules):
        return diagnose(cli, "--no-nomad", "--jobs", jobs, CONSUL_HTTP_TOKEN=cluster.consul.create_token(rules).secret)

    found = with_rules(policy("consul-declared")).expect("ok", "job files")
    assert not found.faults and not found.said("warning", "consul rights"), found
    with_rules(policy("consul-plan")).expect("fault", "consul rights", 'service "web" { policy = "write" }')
    found = with_rules(policy("consul-declared") + 'acl = "write"')
    found.expect("warning", "consul rights", "may write ACLs", "consul-declared.hcl")

    declare(jobs, *(f'service {{ name = "web{n}" }}' for n in range(11)))
    found = with_rules(policy("consul-plan"))
    found.expect("fault", "consul rights", "and 6 more", 'service_prefix "" { policy = "write" }')


@pytest.mark.full
def test_the_rules_that_templates_lack_are_named_and_are_enough(cluster, cli, jobs, tmp_path):
    key, variable, out = f"{unique('app')}/port", f"{unique('app')}/login", tmp_path / "out"
    out.mkdir()
    cluster.consul.api.put(f"/v1/kv/{key}", b"the-keys-value")
    cluster.nomad.api.put(f"/v1/var/{variable}", {"Items": {"password": "the-variables-value"}})
    declare(
        jobs,
        template(out / "a", f'{{{{ key "{key}" }}}}', f'validate = ["touch", "{out}/validated"]'),
        template(out / "b", f'{{{{ with nomadVar "{variable}" }}}}{{{{ .password }}}}{{{{ end }}}}'),
    )
    found = diagnose(cli, "--jobs", jobs)
    found.expect("fault", "templates", f"{out}/a", f'key "{key}" {{ policy = "read" }}', f'path "{variable}"')
    assert found.faults == {"templates"} and "revoked" not in found.said("fault", "templates")

    consul, nomad = (c["fix"].removeprefix("add to its policy: ") for c in found.checks if c["name"] == "templates")
    env = {
        "CONSUL_HTTP_TOKEN": cluster.consul.create_token(policy("consul-node") + consul).secret,
        "NOMAD_TOKEN": cluster.nomad.create_token(policy("nomad-read") + nomad).secret,
    }
    found = diagnose(cli, "--jobs", jobs, **env).expect("ok", "templates", "2 of 2", "`validate` was not run")
    assert not found.faults and "s-value" not in repr(found)
    assert not list(out.iterdir()) and not cli.state_dir.exists()

    cluster.consul.api.delete(f"/v1/kv/{key}")
    assert not diagnose(cli, "--jobs", jobs, **env).expect("warning", "templates", f"{out}/a", key).faults
    diagnose(cli, "--jobs", jobs, NOMAD_TOKEN=None).expect(
        "fault", "templates", "set NOMAD_TOKEN", f'path "{variable}"'
    )


@pytest.mark.full
def test_a_template_without_an_allocation_here_is_not_counted_as_rendered(cli, jobs, tmp_path):
    driver = 'driver = "nomad"\nconfig {\njob = "elsewhere"\ntask = "server"\n}'
    declare(jobs, template(tmp_path / "a", '{{ key "denied" }}'), driver=driver)
    found = diagnose(cli, "--jobs", jobs).expect("ok", "templates", "0 of 1", "no allocation on this node")
    found.expect("warning", "templates", "Nomad has no job elsewhere", "submit it")


@pytest.mark.full
def test_a_template_that_waits_is_named_and_one_that_nomad_would_overwrite_is_a_warning(cluster, cli, run_job, jobs):
    blocks = [
        {"DestPath": "local/fixed", "EmbeddedTmpl": "x", "Once": True},
        {"DestPath": "local/follows", "EmbeddedTmpl": "{{ nomadServices }}", "ChangeMode": "noop"},
    ]
    run_job(job(name := unique("web"), group(tasks=[task(Templates=blocks)])))
    waits = f'template {{\ndestination = "local/fixed"\nsource_key = "{name}"\n}}'
    driver = f'driver = "nomad"\nconfig {{\njob = "{name}"\ntask = "server"\n}}'
    declare(jobs, waits, driver=driver)
    found = diagnose(cli, "--jobs", jobs, **tokens(cluster)).expect("ok", "templates", "0 of 1", "wait for their text")
    found.expect("skipped", "templates", f"{name} does not exist yet", "the job's own text stays")

    declare(jobs, waits, template("local/follows", "y"), driver=driver)
    found = diagnose(cli, "--jobs", jobs, **tokens(cluster))
    found.expect("warning", "templates", "local/follows", "the edit is refused", "once = true")
    assert not found.faults


@pytest.mark.full
def test_each_thing_that_can_be_wrong_with_an_identity_token_is_a_fault(new_sandbox, new_cli, jobs):
    box = new_sandbox(nomad=False)
    cli, args = new_cli(box), ("--no-nomad", "--jobs", jobs)
    names = ("good", "lost", "revoked", "swapped", "open", "garbled")
    declare(jobs, *(f'service {{\nname = "{name}"\nconnect {{ native = true }}\n}}' for name in names))
    assert cli("identities", "--jobs", jobs, env={"CONSUL_HTTP_TOKEN": box.consul.management_token}).code == 0
    files = {file.name.split(".")[-2]: file for file in (cli.state_dir / "identities").glob("*.token")}
    files["lost"].unlink()
    accessor = box.consul.api.using(files["revoked"].read_text()).get("/v1/acl/token/self")["AccessorID"]
    box.consul.api.delete(f"/v1/acl/token/{accessor}")
    files["swapped"].write_text(files["good"].read_text())
    files["open"].chmod(0o644)
    files["garbled"].write_text("not a token")

    found = diagnose(cli, *args).expect("ok", "identity of good")
    for name, words in {
        "lost": "is missing",
        "revoked": "is revoked",
        "swapped": "not the identity of swapped alone",
        "open": "is not 0600",
        "garbled": "was never Consul's",
    }.items():
        found.expect("fault", f"identity of {name}", words, "consul-reconciler identities")

    files["good"].parent.chmod(0o777)
    diagnose(cli, *args).expect("skipped", "identity of good", "cannot be read")
