"""Connect's certificates, reachable datacenters and a variable's times, on real agents and beside Nomad's own text."""

import pytest

from tests.jobs.templates.declaring import template
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond
from tests.support.sandbox.jobs import group, job
from tests.support.sandbox.jobs import task as nomad_task
from tests.support.wait import eventually

TIMES = [".CreateTime", ".ModifyTime.Time.UTC", ".CreateTime.Time.Unix", '.ModifyTime.Time.Format "Jan 2 15:04"']
AS_IN_NOMAD = [
    "{{ len caRoots }}",
    "{{ datacenters true }}",
    '{{ range nomadVarList "demo" }}{{ .CreateTime }}{{ end }}',
    "{{ datacenters false }} {{ caRoots | toJSON }} {{ range caRoots }}{{ .RootCertPEM }}{{ .Active }}{{ end }}",
    '{{ with caLeaf "shop" }}{{ .CertPEM }}{{ .PrivateKeyPEM }}{{ .ServiceURI }} {{ .ValidBefore }}{{ end }}',
    '{{ caLeaf "shop" | toJSON }}',
    '{{ nomadVarList "demo" | toJSON }} {{ with nomadVar "demo" }}{{ .Parent | toJSON }}{{ end }}',
    '{{ with nomadVar "demo" }}' + "".join(f"{{{{ .Metadata{time} }}}}|" for time in TIMES) + "{{ end }}",
]


@pytest.fixture
def render(cli, task, tmp_path):
    def run(text, **env):
        task.declare(template(tmp_path / "out", data=text))
        [row] = cli("render", "--no-nomad", "--jobs", task.jobs, "--json", env=env).json["templates"]
        return row["error"] or (tmp_path / "out").read_text()

    return run


def test_the_text_is_nomads(new_sandbox, new_cli, task, tmp_path):
    box, theirs = new_sandbox(consul_acls=False, nomad_acls=False), tmp_path / "theirs"
    box.nomad.api.put("/v1/var/demo", {"Items": {"a": "b"}})
    eventually(lambda: box.host.consul.api.get("/v1/agent/connect/ca/leaf/shop"), "Consul's CA")
    templates = [{"EmbeddedTmpl": text, "DestPath": f"local/{n}"} for n, text in enumerate(AS_IN_NOMAD)]
    script = f"cp -r local {tmp_path}/copy && mv {tmp_path}/copy {theirs} && exec sleep 600"
    box.nomad.submit(
        job("reference", group(tasks=[nomad_task(command=["/bin/sh", "-c", script], Templates=templates)]))
    )
    task.declare(*(template(tmp_path / str(n), data=text) for n, text in enumerate(AS_IN_NOMAD)))
    result = new_cli(box)("render", "--jobs", task.jobs)
    assert result.code == 0, result.stderr
    eventually(theirs.exists, "Nomad to render")

    ours, nomads = ([(folder / str(n)).read_text() for n in range(len(AS_IN_NOMAD))] for folder in (tmp_path, theirs))
    assert ours == nomads and ours[:2] == ["1", "[dc1]"]


@pytest.mark.full
def test_a_leaf_needs_the_right_to_write_its_service(render, consul_only):
    token = consul_only.consul.create_token(policy("consul-templates") + 'agent_prefix "" { policy = "read" }').secret
    assert 'service "shop" { policy = "write" }' in render('{{ caLeaf "shop" }}', CONSUL_HTTP_TOKEN=token)


@pytest.mark.full
def test_a_datacenter_is_left_out_only_while_another_answers(render, consul_only):
    """The proxy adds a datacenter, to which the real Consul has no path."""
    with Proxy(consul_only.host.consul) as proxy:
        proxy.on("/v1/catalog/datacenters", respond(200, '["dc1", "far"]'))
        assert render("{{ datacenters }} {{ datacenters true }}", CONSUL_HTTP_ADDR=proxy.url) == "[dc1 far] [dc1]"
        proxy.on(r"/v1/catalog/services\?dc=dc1", respond(500, "No cluster leader"))
        assert "Consul cannot answer now" in render("{{ datacenters true }}", CONSUL_HTTP_ADDR=proxy.url)
