"""Templates whose text is in a Consul key."""

from tests.jobs.templates.declaring import becomes, block, hup, reports, template, text_of
from tests.support.policies import policy
from tests.support.wait import eventually


def test_an_edit_of_the_key_reaches_the_file_and_no_bad_one_does(cli, task, keys, start, tmp_path):
    out, key = tmp_path / "out", f"{keys.prefix}/source"
    keys.put("name", "one")
    keys.put("source", f"\ufeffgood {keys.read('name')}")
    task.declare(hup(out, source_key=key, validate=["grep", "-q", "good"]))
    assert cli("validate", "--jobs", task.jobs).code == 0
    daemon = start()
    becomes(out, "good one")
    eventually(lambda: task.told == ["SIGHUP"], "the first signal")

    for text, words in [("good\n{{ if }}", f"{key}:2:"), ("", "is empty"), ("bad", "validate refused")]:
        keys.put("source", text)
        reports(daemon, words)
    keys.delete("source")
    reports(daemon, f"the key {key} has been deleted")
    daemon.stop()
    assert "has been deleted" in cli("render", "--no-nomad", "--jobs", task.jobs).stderr
    assert text_of(out) == "good one" and task.told == ["SIGHUP"]

    keys.put("source", "good again")
    assert cli("render", "--no-nomad", "--jobs", task.jobs).code == 0
    assert text_of(out) == "good again" and task.told == ["SIGHUP", "SIGHUP"]


def test_a_refused_read_of_the_key_keeps_the_file_and_names_the_rule(cli, consul_only, task, keys, tmp_path):
    (out := tmp_path / "out").write_text("old")
    keys.put("source", "new")
    task.declare(template(out, source_key=f"{keys.prefix}/source"))
    token = consul_only.consul.create_token(policy("consul-node")).secret
    result = cli("render", "--no-nomad", "--jobs", task.jobs, env={"CONSUL_HTTP_TOKEN": token})
    assert result.code == 1 and f'key "{keys.prefix}/source"' in result.stderr and text_of(out) == "old"


def test_it_reads_neither_files_nor_the_environment_of_the_process(cli, task, keys, tmp_path):
    (tmp_path / "private").write_text("hidden")
    texts = {
        "file": f'{{{{ file "{tmp_path}/private" }}}}',
        "env": '{{ env "OF_THE_PROCESS" }}',
        "default": '{{ envOrDefault "OF_THE_PROCESS" "x" }}',
        "own": '{{ env "OF_THE_TASK" }} {{ env "NOMAD_TASK_NAME" }}{{ env "NOMAD_META_none" }}',
    }
    for name, text in texts.items():
        keys.put(name, text)
    out = tmp_path / "out"
    blocks = [template(out / name, source_key=f"{keys.prefix}/{name}") for name in (*texts, "missing")]
    task.declare(block("env", OF_THE_TASK="mine"), template(out / "local", data=texts["file"] + texts["env"]), *blocks)

    result = cli("render", "--no-nomad", "--jobs", task.jobs, env={"OF_THE_PROCESS": "hidden"})
    assert {file.name: file.read_text() for file in out.iterdir()} == {"own": "mine t", "local": "hiddenhidden"}
    assert result.code == 1 and result.stderr.count("cannot read the process's environment") == 2
    assert "cannot read files" in result.stderr and "/missing does not exist; create it" in result.stderr
