"""Clients that ask with a task's own token, over the daemon's connections."""

from dataclasses import replace

from reconciler.clients.api import Api
from reconciler.clients.consul import Consul
from reconciler.clients.http.transport import Response
from reconciler.clients.nomad import Nomad
from reconciler.clients.vault import Vault
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

OR_TRUST_IT = "or name the job in trusted_jobs, so that its templates get the daemon's tokens"


class _AsTask(Api):
    def __init__(self, daemons: Api, token: str) -> None:
        super().__init__(daemons.transport)
        self.always, self.headers, self._token = daemons.always, {f"X-{self.name}-Token": token}, token

    def unknown_token(self) -> Unknown:
        return Unknown(
            Fault.TOKEN, f"{self.name} does not know the task's token", "replace the allocation", self.source
        )

    def denied(self, needs: str, what: str = "") -> Unknown:
        if self._token:
            cause, fix = f"the task's {self.name} token {what or 'is denied'}", f"grant the task {needs}"
        else:
            cause, fix = f"the task has no {self.name} token", f"give it a {self.source} block"
        return Unknown(Fault.DENIED, cause, f"{fix}, {OR_TRUST_IT}", self.source)


class ConsulAsTask(_AsTask, Consul):
    pass


class NomadAsTask(_AsTask, Nomad):
    pass


class VaultAsTask(Vault):
    def __init__(self, daemons: Vault, token: str, namespace: str) -> None:
        self.interval, self.transport = daemons.interval, daemons.transport
        self.headers = {"X-Vault-Token": token} | ({"X-Vault-Namespace": namespace} if namespace else {})

    def token(self) -> FoundOrUnknown[str]:
        return Found(self.headers["X-Vault-Token"])

    def _failure(self, answer: Response, needs: str) -> Unknown:
        failure = super()._failure(answer, needs)
        if answer.status != 403:
            return failure
        fix = f"grant the task {needs}, {OR_TRUST_IT}"
        return replace(failure, cause="the task's Vault token is denied, or has expired", fix=fix, needs="")
