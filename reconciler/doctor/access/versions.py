"""Releases with known deregistration bugs. The reconciler cleans up after them, so they are only warnings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from reconciler.doctor.check import CheckResult, ok, warning
from reconciler.model.allocation import NomadNode

Version = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Bug:
    since: Version
    fixed: Version
    effect: str


_CONSUL_BUGS = (
    _Bug((0,), (1, 11, 0), "does not say when ACLs have shortened a list"),
    _Bug((0,), (1, 15, 0), "leaves an entry in the catalog once the token that registered it is gone"),
)
_NOMAD_BUGS = (
    _Bug((0,), (1, 5, 6), "can leave group services behind after an allocation restarts"),
    _Bug((1, 7, 0), (1, 9, 1), "deregisters with the workload's token, which may be logged out by then"),
    _Bug((0,), (1, 9, 1), "registers nothing more on a node once it fails to remove one entry"),
)


def parse_version(text: str) -> Version | None:
    match = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", text)
    return tuple(map(int, match.groups())) if match else None


def release_of(client: NomadNode) -> str:
    return client.attributes.get("nomad.version", "")


def before(text: str, version: Version) -> bool:
    """False for a release that is not known."""
    return (parse_version(text) or version) < version


def check_consul_version(text: str, *, acls: bool) -> Iterator[CheckResult]:
    """Each of Consul's bugs needs ACLs."""
    return _check("consul version", [text], _CONSUL_BUGS if acls else ())


def check_nomad_versions(clients: Iterable[NomadNode]) -> Iterator[CheckResult]:
    return _check("nomad version", map(release_of, clients), _NOMAD_BUGS)


def _check(name: str, releases: Iterable[str], known: Sequence[_Bug]) -> Iterator[CheckResult]:
    for version, text in sorted({(parsed, text) for text in releases if (parsed := parse_version(text))}):
        if bugs := [bug for bug in known if bug.since <= version < bug.fixed]:
            fixed = ".".join(map(str, max(bug.fixed for bug in bugs)))
            yield warning(name, f"{text} {', and '.join(bug.effect for bug in bugs)}", f"upgrade to {fixed} or later")
        else:
            yield ok(name, text)
