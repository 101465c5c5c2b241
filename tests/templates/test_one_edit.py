"""The steps of docs/templates.md, on the shipped job: HAProxy under Docker and Nomad, on two clients."""

import re
import shlex
import shutil
import subprocess
import tarfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from reconciler.sandbox.jobs import service
from tests.declared.declared_host import write
from tests.support.cli import Cli
from tests.support.needs import needs
from tests.support.sandbox.jobs import group, job
from tests.support.wait import eventually
from tests.templates.declaring import reports, tokens
from tests.templates.traffic import Traffic, get

ROOT = Path(__file__).parents[2]
JOBS = "/etc/consul-reconciler/jobs"
PORT = 8080


class RootCli(Cli):
    """As `install-units --jobs` runs the daemon."""

    def _command(self, args):
        state = ["--state-dir", self.folder / "root-state"] * (args[0] == "run")
        return [self.python, "-P", "-m", "reconciler", *map(str, [*args, *state])]


def import_haproxy(hosts, image, archive):
    """No registry is reachable, so the image holds this machine's HAProxy."""
    program = shutil.which("haproxy")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in (program, *libraries):
            tar.add(path)
    for host in hosts:
        host.machine.docker.request("POST", f"/images/create?fromSrc=-&repo={image}", archive.read_bytes())


def documented(start, jobs):
    """The manual's command that starts with these words."""
    [line] = re.findall(rf"^{start} .*", (ROOT / "docs" / "templates.md").read_text().replace("\\\n", ""), re.M)
    return shlex.split(line.replace(JOBS, str(jobs)), comments=True)


def allocations(box, spec):
    """What a restart or a new version of the job would change."""
    return {
        each["ID"]: (each["JobVersion"], each["ClientStatus"], each["TaskStates"]["haproxy"]["StartedAt"])
        for each in box.nomad.allocations(spec)
    }


@pytest.mark.parametrize("store", ["consul", pytest.param("nomad", marks=pytest.mark.full)])
def test_adopt_and_one_put_change_haproxy_on_two_clients_and_no_request_fails(new_sandbox, tmp_path, store):
    needs("haproxy", "ldd")
    box = new_sandbox(hosts=2, containers=True, consul=store == "consul")
    hcl, flags = (ROOT / "deploy" / "nomad" / "haproxy.nomad.hcl").read_text(), []
    if store == "nomad":
        hcl, flags = hcl.replace(':= service "api"', ':= nomadService "api"'), ["--no-consul"]
    else:  # Nomad 1.11 cannot log in to this Consul, so its own block reads as the anonymous token.
        rules = 'service_prefix "" { policy = "read" }\nnode_prefix "" { policy = "read" }'
        readable = box.consul.api.put("/v1/acl/policy", {"Name": "catalog", "Rules": rules})["ID"]
        box.consul.api.put("/v1/acl/token/00000000-0000-0000-0000-000000000002", {"Policies": [{"ID": readable}]})
    spec = box.nomad.api.put("/v1/jobs/parse", {"JobHCL": hcl, "Canonicalize": True})
    import_haproxy(box.hosts, spec["TaskGroups"][0]["Tasks"][0]["Config"]["image"], tmp_path / "image.tar")

    def run_backends(count):
        backends = job("api", group(services=[service("api", Provider=store)], count=count))
        return [allocation["ID"] for allocation in box.run_job(backends)]

    first = run_backends(1)
    box.nomad.submit(spec)
    box.nomad.wait_for(spec, "running", 2)
    before = allocations(box, spec)

    with ExitStack() as stack:
        streams = [stack.enter_context(Traffic(PORT, host.address)) for host in box.hosts]
        daemons = []
        for host in box.hosts:
            cli = stack.enter_context(closing(RootCli(box, host, env=tokens(box))))
            (jobs := box.folder / f"jobs-{host.name}").mkdir(0o755)
            daemons.append(cli.daemon("--jobs", jobs, *flags))
            adopted = cli(*documented("consul-reconciler adopt", jobs)[1:], *flags)
            assert (adopted.code, adopted.stderr) == (0, "")

        put = documented({"consul": "consul kv put", "nomad": "nomad var put"}[store], jobs)
        assert shlex.join(put) in adopted.stdout
        source = Path(put[-1].partition("@")[2])
        route = '    http-request return status 200 content-type text/plain string "{{ env "node.unique.name" }}"'
        edited = source.read_text().replace("    default_backend", f"{route} if {{ path /who }}\n    default_backend")

        def publish(text):
            source.write_text(text)
            operator = box.environment() | {"NOMAD_TOKEN": box.nomad.management_token}
            operator |= {"CONSUL_HTTP_TOKEN": box.consul.management_token} if store == "consul" else {}
            program = getattr(box, store).binary
            subprocess.run([program, *put[1:]], env=operator, capture_output=True, check=True, timeout=60)

        def each_host_has_the_route():
            return all(get(PORT, "/who", host.address) == (200, host.name) for host in box.hosts)

        assert [get(PORT, "/who", host.address)[1] for host in box.hosts] == first * 2
        # The manual's way to try an edit, with the `validate` line that `adopt` suggests.
        source.write_text(edited + "    balanse roundrobin\n")
        trial = (jobs / "haproxy.hcl").read_text().replace("# validate =", "validate =")
        (box.folder / "trial").mkdir(0o755)
        write(box.folder / "trial/haproxy.hcl", re.sub("source_(key|variable) .*", f'source = "{source}"', trial))
        tried = cli("render", "--jobs", box.folder / "trial", "--dry-run", *flags)
        assert tried.code == 1 and "+    balanse" in tried.stdout and "unknown keyword 'balanse'" in tried.stderr

        publish(edited)
        eventually(each_host_has_the_route, "the new route")

        both = run_backends(2)
        for stream in streams:
            stream.comes_from(both)

        publish(edited + "{{ end }}")
        eventually(lambda: all("unexpected end" in daemon.log for daemon in daemons), "both to refuse the edit")
        assert all("degraded" in daemon.health()[1] for daemon in daemons) and each_host_has_the_route()
        publish(edited)
        for daemon in daemons:
            reports(daemon)
    assert allocations(box, spec) == before and len(before) == 2
