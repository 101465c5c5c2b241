from uuid import uuid4

import pytest

from tests.jobs.templates.declaring import HostTask, tokens


@pytest.fixture(scope="session")
def consul_only(new_session_sandbox):
    return new_session_sandbox(nomad=False)


@pytest.fixture
def cli(consul_only, new_cli):
    return new_cli(consul_only, env=tokens(consul_only))


@pytest.fixture
def task(tmp_path):
    return HostTask(tmp_path)


class Keys:
    """Keys under a prefix of the test's own."""

    def __init__(self, api):
        self.api, self.prefix = api, uuid4().hex[:8]

    def put(self, name, value):
        self.api.put(f"/v1/kv/{self.prefix}/{name}", value.encode())

    def delete(self, name):
        self.api.delete(f"/v1/kv/{self.prefix}/{name}")

    def read(self, name, function="key"):
        return f'{{{{ {function} "{self.prefix}/{name}" }}}}'


@pytest.fixture
def keys(consul_only):
    return Keys(consul_only.consul.api)


@pytest.fixture
def start(cli, task):
    """Starts a daemon on the task's job file."""
    return lambda *flags, **options: cli.daemon("--no-nomad", "--jobs", task.jobs, *flags, **options)
