from uuid import uuid4

import pytest

from tests.support.ghosts import make_nomad_ghost
from tests.support.sandbox.jobs import web_job


class HostWithJob:
    """A host with one live job, on which stale entries can be made at will."""

    def __init__(self, box):
        self.box = box
        self.job = web_job("live")
        self.live = box.entries(*box.run_job(self.job))
        [self._ended] = box.run_job(ended := web_job("ended"))
        box.nomad.stop_job(ended)
        box.nomad.wait_for(ended, "complete")

    def stale(self, service="ended", **fields):
        """In the catalog only, where Nomad's own sweep cannot take it first."""
        entry = f"_nomad-task-{self._ended['ID']}-server-{service}-{uuid4().hex[:8]}"
        return make_nomad_ghost(self.box, entry, service, **fields)

    def catalog(self):
        return self.box.consul.catalog(self.box.host.name).keys()

    def tokens(self, consul, nomad):
        """The environment for tokens with these rules."""
        return {
            "CONSUL_HTTP_TOKEN": self.box.consul.create_token(consul).secret,
            "NOMAD_TOKEN": self.box.nomad.create_token(nomad).secret,
        }


@pytest.fixture(scope="module")
def new_job_host(new_module_sandbox):
    return lambda **layout: HostWithJob(new_module_sandbox(**layout))
