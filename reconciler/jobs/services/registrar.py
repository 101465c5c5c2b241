"""Compares declared entries with Consul, and registers them."""

import asyncio
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any, NamedTuple

from reconciler.clients import consul_agent
from reconciler.clients.consul import Consul
from reconciler.clients.consul_agent import AgentCheck
from reconciler.clients.http.rate_limits import for_each
from reconciler.jobs.services.catalog_copy import copy_to_catalog
from reconciler.jobs.services.differences import checks_differ, service_differences, surplus_checks
from reconciler.model.entry import SIDECAR_SUFFIX, ConsulService, Layer
from reconciler.model.finding import Finding, Outcome
from reconciler.model.jobs.declared_job import DeclaredEntry
from reconciler.model.observation import ConsulNode
from reconciler.model.read import Fault, Found, Unknown
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.state.journal import Journal
from reconciler.sweep.observe.shared_reads import ReadProblems

log = logging.getLogger(__name__)


class _Digests(NamedTuple):
    """Digests of the token and the request that registered an entry. Consul shows neither afterwards."""

    token: str
    request: str


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Registrar:
    def __init__(self, consul: Consul, database: Database) -> None:
        self._consul, self._database = consul, database
        self._digests = Document(database, "declared/registered", dict[str, _Digests])
        self._entries: dict[str, DeclaredEntry] = {}  # By entry ID, including the IDs of sidecars.
        self._services: Mapping[str, ConsulService] = {}
        self._sidecar_lock = asyncio.Lock()
        self._checks: Mapping[str, list[AgentCheck]] = {}
        self._unsynced: set[str] = set()  # The agent holds these, and the catalog's copy is missing or differs.
        self._right_on_agent: set[str] = set()

    @property
    def token_digest(self) -> str:
        """Empty if there is no token."""
        token = self._consul.transport.credentials.token()
        return _digest(token.value) if isinstance(token, Found) and token.value else ""

    async def changes(
        self, entries: Sequence[DeclaredEntry], node: ConsulNode, problems: ReadProblems, acts: bool
    ) -> dict[str, str]:
        """Maps the ID of each entry that must be registered again to the reason."""
        self._entries = {entry_id: entry for entry in entries for entry_id in entry.names}
        self._services, self._checks, self._unsynced, self._right_on_agent = {}, {}, set(), set()
        present = [seen for seen in node.entries if seen.id in self._entries]
        if not present:
            return {}
        services = problems.note(await self._consul.agent_services())
        checks = problems.note(await consul_agent.declared_checks(self._consul))
        if isinstance(services, Unknown) or isinstance(checks, Unknown):
            return {}
        self._services, self._checks = services.value, defaultdict(list)
        for check in checks.value.values():
            self._checks[check.service_id].append(check)

        stored, token, changes = self._digests.load() or {}, self.token_digest, {}
        for seen in present:
            if seen.id not in self._services:
                continue
            entry = self._entries[seen.id]
            digests = stored.get(entry.id) or _Digests("", _digest(entry.request))
            fields = service_differences(entry, self._services[seen.id])
            if checks_differ(entry, seen.id, self._checks[seen.id]):
                fields.append("checks")
            if node.whole and (
                Layer.CATALOG not in seen.layers or (not fields and service_differences(entry, seen.registration))
            ):
                self._unsynced.add(seen.id)
            if fields:
                changes[seen.id] = f"it differs from its job file in: {', '.join(fields)}"
            elif digests.request != _digest(entry.request):
                changes[seen.id] = "its job file has changed"
            elif acts and digests.token != token:  # `plan` may run with another token.
                changes[seen.id] = "the agent may still use another token for it"
            else:
                self._right_on_agent.add(seen.id)
                if seen.id in self._unsynced:
                    changes[seen.id] = "the catalog's copy is missing or differs from the agent's"
        return changes

    async def register(self, findings: list[Finding]) -> list[Finding]:
        """An entry counts as registered once the catalog has it as it was declared."""
        journal, token = Journal(self._database), self.token_digest
        journal.begin(findings)
        entries = {self._entries[finding.id].id: self._entries[finding.id] for finding in findings}
        answers = await for_each(entries, lambda key: self._put_right(findings[0].node, entries[key]))
        failures = {key: answer for key, answer in answers.items() if isinstance(answer, Unknown)}
        accepted = [entry for entry in entries.values() if entry.id not in failures]
        kept = {key: digests for key, digests in (self._digests.load() or {}).items() if key in self._entries}
        self._digests.save(kept | {entry.id: _Digests(token, _digest(entry.request)) for entry in accepted})
        if accepted:
            failures |= await self._unverified(findings[0].node, accepted)

        results = []
        for finding in findings:
            if failure := failures.get(self._entries[finding.id].id):
                results.append(finding.ended(Outcome.FAILED, str(failure)))
            else:
                results.append(finding.ended(Outcome.REGISTERED))
                fields = {"node": finding.node, "id": finding.id, "reason": finding.reason, "detail": finding.detail}
                log.info("service registered", extra=fields)
        journal.finish(results)
        return results

    async def _put_right(self, node: str, entry: DeclaredEntry) -> Unknown | None:
        """The agent is left alone if only the catalog is wrong, since registering restarts its checks."""
        copies = [await copy_to_catalog(self._consul, node, key) for key in entry.names if key in self._unsynced]
        if not self._right_on_agent.issuperset(entry.names):
            return await self._register(entry)
        return next(filter(None, copies), None)

    async def _register(self, entry: DeclaredEntry) -> Unknown | None:
        names = list(entry.names.values())
        # Consul gives sidecars that are registered at the same moment the same port.
        async with self._sidecar_lock if len(entry.names) > 1 else nullcontext():
            failure = await consul_agent.register(self._consul, Layer.AGENT, self._request(entry), names)
        for entry_id, name in entry.names.items():
            for check_id in surplus_checks(entry, entry_id, self._checks.get(entry_id, ())):
                failure = failure or await consul_agent.deregister_check(self._consul, check_id, name)
        return failure

    def _request(self, entry: DeclaredEntry) -> dict[str, Any]:
        """Builds the request. It keeps overridden tags, and the port that Consul chose for a sidecar."""
        request = deepcopy(entry.request)
        if (held := self._services.get(entry.id)) and request["EnableTagOverride"]:
            request["Tags"] = held.tags
        if (held := self._services.get(entry.id + SIDECAR_SUFFIX)) and held.id in entry.names:
            request["Connect"]["SidecarService"].setdefault("Port", held.port)  # Its proxy listens there.
        return request

    async def _unverified(self, node: str, entries: list[DeclaredEntry]) -> dict[str, Unknown]:
        read = await self._consul.catalog_node(node)
        if not isinstance(read, Found):
            why = str(read) if isinstance(read, Unknown) else "the catalog does not show the node"
            return {entry.id: Unknown(Fault.BAD_ANSWER, f"it could not be verified: {why}") for entry in entries}
        catalog = read.value.services
        missing = Unknown(Fault.BAD_ANSWER, "the agent has it, but the catalog does not", "see the Consul agent's log")
        return {
            entry.id: missing
            for entry in entries
            if any(key not in catalog or service_differences(entry, catalog[key]) for key in entry.names)
        }
