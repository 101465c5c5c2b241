"""What lets the suite run on the Consul that SANDBOX_CONSUL names."""

import pytest

from reconciler.sandbox.api import ApiError


@pytest.mark.full
def test_the_agent_token_that_keeps_ghosts_deletes_every_other_service(new_sandbox):
    """The test sends the delete that an agent sends from 1.15, since the pinned one uses another token."""
    box = new_sandbox(nomad=False)
    agent, name = box.host.consul, 'a "ghost"'
    as_agent = agent.api.using(box.consul.limit_agent_token(agent, name).secret)
    agent.register("kept", name)
    agent.register("other", "other")

    as_agent.put("/v1/catalog/deregister", {"Node": agent.name, "ServiceID": "other"})
    with pytest.raises(ApiError, match="Permission denied"):
        as_agent.put("/v1/catalog/deregister", {"Node": agent.name, "ServiceID": "kept"})
    assert "kept" in box.consul.catalog(agent.name)
