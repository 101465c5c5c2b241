"""A host outside Nomad: a real Consul, a folder of job files, and tasks that the `command` driver reaches."""

from contextlib import suppress

import pytest

from reconciler.sandbox.api import ApiError
from tests.jobs.declared.declared_host import DeclaredHost


@pytest.fixture(scope="session")
def consul_only(new_session_sandbox):
    box = new_session_sandbox(nomad=False, start=False)
    block = box.ports.block()
    box.host.consul.config["ports"] |= {"sidecar_min_port": block[0], "sidecar_max_port": block[-1]}
    return box.start()


@pytest.fixture
def declared_host(consul_only, new_cli, tmp_path):
    cli = new_cli(consul_only)
    yield DeclaredHost(consul_only, cli, tmp_path)
    cli.close()
    api = consul_only.consul.api
    for entry_id in consul_only.host.consul.services():
        with suppress(ApiError):  # A sidecar goes with its parent.
            api.put(f"/v1/agent/service/deregister/{entry_id}")
    for token in api.get("/v1/acl/tokens"):
        if token["Description"].startswith("consul-reconciler"):
            api.delete(f"/v1/acl/token/{token['AccessorID']}")
