from contextlib import closing

import pytest

from tests.jobs.apply.edited_job import EditedJob, client_tokens, follow_edits
from tests.support.cli import Cli


@pytest.fixture(scope="session")
def box(new_session_sandbox):
    """Nomad alone, with ACLs."""
    return new_session_sandbox(consul=False)


@pytest.fixture(scope="module")
def daemon(box):
    with closing(Cli(box, env=client_tokens(box))) as cli:
        yield follow_edits(cli, "--interval", "1s")


@pytest.fixture
def new_app(new_cli, tmp_path):
    apps = []

    def new(box):
        apps.append(EditedJob(box, new_cli, tmp_path))
        return apps[-1]

    yield new
    for app in apps:
        app.box.nomad.stop_job(app.spec)


@pytest.fixture
def app(box, new_app):
    return new_app(box)
