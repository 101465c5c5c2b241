from uuid import uuid4

import pytest

from tests.jobs.templates.declaring import template, tokens
from tests.support.sandbox.vault import Vault


@pytest.fixture(scope="session")
def vault(consul_only):
    return Vault(consul_only)


@pytest.fixture
def name():
    return uuid4().hex[:8]


@pytest.fixture
def configure(tmp_path):
    """Writes the `[vault]` table of the configuration that `cli` uses."""

    def write(*lines):
        (tmp_path / "config.toml").write_text("\n".join(["[vault]", 'interval = "1s"', *lines]))

    write()
    return write


@pytest.fixture
def cli(consul_only, vault, new_cli, configure, tmp_path):
    env = {"CONSUL_RECONCILER_CONFIG": tmp_path / "config.toml"}
    return new_cli(consul_only, env=tokens(consul_only) | vault.variables() | env)


@pytest.fixture
def render(cli, task, tmp_path):
    """Renders the templates once. Returns the text of each, or "error: " and its cause."""

    def run(*texts, **env):
        paths = [tmp_path / f"{uuid4().hex}.out" for _ in texts]
        task.declare(*(template(path, data=text) for path, text in zip(paths, texts, strict=True)))
        rows = cli("render", "--no-nomad", "--jobs", task.jobs, "--json", env=env).json["templates"]
        errors = {row["destination"]: row["error"] for row in rows}
        return [f"error: {errors[str(path)]}" if errors[str(path)] else path.read_text() for path in paths]

    return run
