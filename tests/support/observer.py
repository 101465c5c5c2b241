"""Consul as python-consul2 sees it: a witness that shares no code with the product or the sandbox."""

import warnings
from unittest import mock

import consul

from reconciler.sandbox.processes import clean_environment


class Observer:
    def __init__(self, agent):
        tls = agent.shared.tls
        # The library lets CONSUL_* variables override its arguments.
        with mock.patch.dict("os.environ", clean_environment(), clear=True), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self.client = consul.Consul(
                host=agent.address,
                port=agent.port,
                token=agent.api.token,
                scheme="https" if tls else "http",
                verify=str(tls.ca_file) if tls else True,
                cert=(str(tls.cert_file), str(tls.key_file)) if tls else None,
            )
        self.client.http.session.trust_env = False
        self.node = agent.name

    def agent(self):
        """The agent's services, by ID."""
        return self.client.agent.services()

    def catalog(self, node=None):
        """The catalog's services for this node or another, by ID."""
        return (self.client.catalog.node(node or self.node)[1] or {}).get("Services") or {}

    def anywhere(self):
        """The IDs that the agent or this node's catalog has."""
        return self.agent().keys() | self.catalog().keys()

    def everywhere(self):
        """The IDs that both have."""
        return self.agent().keys() & self.catalog().keys()
