"""Service identity tokens for the Connect services of declared jobs: one token and one file for each."""

from collections import defaultdict
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from reconciler.clients import consul_identities as acl
from reconciler.clients.consul import Consul
from reconciler.jobs.files.folder_marks import has_moved, is_same, name_of
from reconciler.jobs.files.last_good import LastGood
from reconciler.jobs.files.private_files import private_folder
from reconciler.model.allocation import NomadNode
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs.declared_job import Snapshot
from reconciler.model.read import Absent, Unknown, require
from reconciler.state.database import Database

_SUFFIX = ".token"
_OWNER = ".jobs-folder"  # Beside the tokens' files. It names the jobs folder that they were issued for.


class TokenAction(StrEnum):
    KEEP = "keep"
    ISSUE = "issue"
    WRITE = "write"  # The token is right, but its file is not.
    REVOKE = "revoke"
    HOLD = "hold"


class TokenStep(NamedTuple):
    action: TokenAction
    identity: str
    service: str
    file: Path | None
    error: str = ""


def token_file(database: Database, identity: str) -> Path:
    return database.path.parent / "identities" / f"{identity}{_SUFFIX}"


def declared_identities(snapshot: Snapshot) -> dict[str, str]:
    """Service names, by identity."""
    return {entry.identity: entry.service.name for entry in snapshot.entries if entry.identity}


def stored_secret(file: Path) -> tuple[str, bool]:
    """Returns the file's secret, and whether only its owner can read it. Raises OSError."""
    with private_folder(file.parent) as folder:
        return folder.read(file.name).strip(), folder.mode(file.name) == 0o600


class Identities:
    """Finds this node's tokens by their description, so no token is forgotten if the state is lost."""

    def __init__(self, consul: Consul, node: NomadNode, database: Database, jobs: Path, *, acts: bool) -> None:
        self._consul, self._database, self._jobs, self._acts = consul, database, jobs, acts
        self._files = token_file(database, "").parent
        self.errors: list[str] = []  # Why tokens are held, if the job files do not say.
        self._description_prefix = f"consul-reconciler identity on {node.datacenter}/{node.name}:"

    async def reconcile(self, snapshot: Snapshot) -> list[TokenStep] | None:
        """Returns None when ACLs are off."""
        listed = await acl.list_tokens(self._consul)
        if isinstance(listed, Absent):
            return None
        ours: defaultdict[str, list[acl.ServiceToken]] = defaultdict(list)
        for token in require(listed):
            prefix, _, identity = token.description.rpartition(" ")
            if prefix == self._description_prefix:
                ours[identity].append(token)

        wanted, steps = declared_identities(snapshot), []
        undeclared = sorted(ours.keys() - wanted.keys())
        owner, files = self._stored()
        folder = name_of(self._jobs, [owner])
        owns = snapshot.whole and self._owns(folder, owner, declares_all=not undeclared)
        for identity, service in wanted.items():
            steps += await self._ensure_token(identity, service, ours[identity])
        held = [identity for identity in undeclared if not owns or identity not in files]
        for identity in undeclared:
            steps += [await self._revoke(identity, token, hold=identity in held) for token in ours[identity]]
        if held and not snapshot.errors:
            cause = (
                "nothing shows that they were issued for this folder" if snapshot.whole else "it is empty or changing"
            )
            fix = "check --jobs and --state-dir, or delete those tokens in Consul"
            self.errors.append(f"{self._jobs}: it does not declare the tokens of {', '.join(held)}, but {cause}; {fix}")
        if self._acts and owns:
            self._tidy_files(folder, keep={*wanted, *(step.identity for step in steps if step.error)})
        return steps

    def _stored(self) -> tuple[str, set[str]]:
        """Returns the jobs folder that the tokens' files are for, if it is known, and their identities."""
        owner, identities = "", set()
        with suppress(OSError), private_folder(self._files) as folder:
            identities = {name.removesuffix(_SUFFIX) for name in folder.names()}
            owner = folder.read(_OWNER)
        return owner, identities

    def _owns(self, folder: str, owner: str, *, declares_all: bool) -> bool:
        if owner and not has_moved(owner):
            return owner == folder or is_same(owner, self._jobs)
        # A pass keeps copies only of a folder whose services it may register.
        return declares_all or LastGood(self._jobs, self._database.path.parent).path.is_dir()

    async def _ensure_token(self, identity: str, service: str, tokens: list[acl.ServiceToken]) -> list[TokenStep]:
        file, stored, private = token_file(self._database, identity), "", False
        with suppress(OSError):
            stored, private = stored_secret(file)
        action = TokenAction.ISSUE
        try:
            good = {require(await acl.read_secret(self._consul, t)): t for t in tokens if t.is_only(service)}
            # A proxy may be running on a token whose file was lost.
            secret = stored if stored in good else next(iter(good), "")
            if secret:
                action = TokenAction.KEEP if secret == stored and private else TokenAction.WRITE
            if self._acts and action is not TokenAction.KEEP:
                with private_folder(file.parent, create=True) as folder:
                    description = f"{self._description_prefix} {identity}"
                    content = secret or require(await acl.create_token(self._consul, description, service))
                    folder.write(file.name, content)
        except ReconcilerError as error:
            return [TokenStep(action, identity, service, file, str(error))]
        except OSError as error:
            fix = "run it as root, or name another folder with --state-dir"
            return [TokenStep(action, identity, service, file, f"cannot write {file}: {error.strerror}; {fix}")]
        surplus = [await self._revoke(identity, token) for token in tokens if token is not good.get(secret)]
        return [TokenStep(action, identity, service, file), *surplus]

    async def _revoke(self, identity: str, token: acl.ServiceToken, *, hold: bool = False) -> TokenStep:
        service = ", ".join(each.service_name for each in token.service_identities)
        answer = await acl.revoke_token(self._consul, token) if self._acts and not hold else None
        error = str(answer) if isinstance(answer, Unknown) else ""
        return TokenStep(TokenAction.HOLD if hold else TokenAction.REVOKE, identity, service, None, error)

    def _tidy_files(self, owner: str, keep: set[str]) -> None:
        # A failure is harmless: the file holds a revoked token.
        with suppress(OSError, UnicodeError), private_folder(self._files) as folder:
            for name in folder.names():
                if name.endswith(_SUFFIX) and name.removesuffix(_SUFFIX) not in keep:
                    folder.delete(name)
            folder.write(_OWNER, owner)
