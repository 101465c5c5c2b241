"""One entry: what each witness says, which rule decided, and what would change the verdict."""

from reconciler.model.allocation import AllocationState
from reconciler.model.entry import Layer, Owner, owner_of
from reconciler.model.finding import NO_TRAFFIC, WORDS, Finding, Kind, Reason, Verdict
from reconciler.model.observation import NOT_SCANNED, PAUSE_KEY
from reconciler.model.processes import pid_of
from reconciler.model.read import Absent, Found, Unknown
from reconciler.plan.evidence import Evidence

_NEXT_PASS = "`sync` or the daemon will remove it; the `exclude` setting would keep it"
_GETS_NO_TRAFFIC = (
    "a live service is never removed, though a step on a request's way to it fails",
    "the cure in the verdict; `explain SERVICE` shows every step",
)

# For each reason: the rule, and what would change the verdict.
RULES: dict[Reason, tuple[str, str]] = {
    Reason.HOST_STOPPING: ("a host's entries are removed when it shuts down", _NEXT_PASS),
    Reason.ALLOCATION_FINISHED: ("an allocation that has ended, with every task dead, never runs again", _NEXT_PASS),
    Reason.HOST_REBOOTED: (
        "an entry from an earlier boot is stale until the Nomad client has run in this one",
        "it is judged by its allocation again once the Nomad client is up, or one of its tasks runs",
    ),
    Reason.TASK_DEAD: ("with no Nomad client on its host, nothing can start a dead task again", _NEXT_PASS),
    Reason.NOMAD_UNAVAILABLE: ("an entry is held while Nomad cannot answer", "it is judged once its leader answers"),
    Reason.ALLOCATION_HIDDEN: (
        "an allocation that the token may not read may be live",
        'it is judged once the Nomad token is valid and has namespace "*" { capabilities = ["read-job"] }',
    ),
    Reason.SERVICE_UNDECLARED: (
        "a service that its job no longer declares is removed once the agent has dropped it",
        "declaring it again keeps it; while the agent has it, `remove --force` clears it",
    ),
    Reason.ALLOCATION_LIVE: (
        "a live allocation's entry is kept, whatever its health",
        "it is removed once the allocation is complete or failed, with every task dead",
    ),
    Reason.OTHER_CLUSTER: (
        "on a node where no client of this region runs, an unknown allocation may be another cluster's",
        "it is judged by a reconciler for that cluster, or here with own_all_nodes = true",
    ),
    Reason.NODE_UNLINKED: (
        "on a node where no client of this region runs, an unknown allocation may be another cluster's",
        "it is judged once the reconciler asks this host's own Nomad cluster, or with own_all_nodes = true",
    ),
    Reason.CATALOG_GHOST: ("an entry is stale if its agent lacks it and its allocation is lost or unknown", _NEXT_PASS),
    Reason.STILL_SERVING: (
        "an entry that still serves is held, even if its allocation is lost or unknown, or its task is stopped",
        "if its Nomad client is down or cut off, bring that back, and Nomad settles the allocation. "
        "The entry is removed once its tasks have stopped and its ports no longer serve",
    ),
    Reason.ALLOCATION_FORGOTTEN: (
        "a lost or unknown allocation is over if the client on its host lacks it, and nothing of it runs",
        _NEXT_PASS,
    ),
    Reason.ALLOCATION_QUIET: ("a lost or unknown allocation is over once its tasks stay stopped", _NEXT_PASS),
    Reason.HOST_DEAD: (
        "entries are removed once both Nomad and Consul have seen their host as down for the grace period",
        "it stays if the host returns before the next pass",
    ),
    Reason.UNCONFIRMED: (
        "one witness is not enough: tasks may still serve after a partition or a restore",
        "it is removed once a second witness agrees: the client reports the allocation ended or returns without it, "
        "its tasks stay stopped for the grace period, or in cluster scope its host stays dead for the grace period",
    ),
    Reason.NOT_REGISTERED: (
        "a service that runs and is declared should be in Consul",
        "it is kept once its owner has registered it; `doctor` says why that has not happened",
    ),
    Reason.NOMAD_AGENT: (
        "a Nomad agent's own entry is kept",
        "it is removed once the agent advertises another address, or in cluster scope when its host is dead",
    ),
    Reason.AGENT_SUPERSEDED: ("a Nomad agent's entry is stale once the agent has moved to a new address", _NEXT_PASS),
    Reason.DECLARED_JOB: ("only a pass with the job files judges their entries", "give --jobs DIR, on its own host"),
    Reason.TASK_RUNNING: (
        "a declared service is kept while its task runs",
        "it is removed once the task stops and its port no longer serves, or no job file declares it",
    ),
    Reason.TASK_STOPPED: (
        "a declared service, or one that only the catalog has, is stale while its task is stopped",
        "starting the task keeps it",
    ),
    Reason.TASK_UNKNOWN: ("a task whose state is unknown may be running", "it is judged once its driver answers"),
    Reason.SERVICE_CHANGED: ("a declared service follows its job file", "it is kept once it is registered again"),
    Reason.NOT_OURS: ("an entry that is neither Nomad's nor the reconciler's is never judged", "`remove` removes it"),
    Reason.EXCLUDED: ("an entry that the settings leave out is never judged", "changing `include` or `exclude`"),
    Reason.PAUSED: (
        f"no removal happens while the key {PAUSE_KEY} exists, or cannot be read",
        f"it is removed after `consul kv delete {PAUSE_KEY}`",
    ),
    Reason.BREAKER: (
        "after a restore of Nomad, or when many hosts fail at once, entries of lost or unknown allocations are held",
        "it is removed by `sync --force --grace 0` in this scope, once you know that those tasks have stopped",
    ),
    Reason.NOT_ENABLED: ("it is proven stale, but this kind is removed only on request", "the flag in the verdict"),
    Reason.NOT_IN_CATALOG: (
        "a service that only its agent has cannot be found",
        "it is kept once the agent has a token that may write the service",
    ),
    Reason.IN_MAINTENANCE: (
        "a live service is kept, though maintenance mode hides it",
        "it takes traffic again after `consul maint -disable` on its host",
    ),
    Reason.SERVICE_DIFFERS: (
        "a live service is kept, though its entry is not what its job says",
        "it is right again once Nomad has registered it anew, usually within a minute",
    ),
    Reason.HOST_LOST: (
        "an allocation that Nomad has not given up keeps its entries, even on a host that nothing can reach",
        "it is removed after the grace period once you have purged the Nomad node",
    ),
    Reason.ALLOCATION_STUCK: (
        "a dead task's entry is kept while its Nomad client calls it running: the client would register it again",
        "it is removed once Nomad ends the allocation, as after `nomad alloc stop`",
    ),
    Reason.CHECK_GHOST: (WORDS[Kind.CHECK].rule, _NEXT_PASS),
    Reason.NODE_DEAD: (WORDS[Kind.NODE].rule, "it stays if the host returns before the next pass"),
    Reason.OPERATOR: ("an operator's `remove` overrides the other rules", "nothing"),
    **dict.fromkeys(NO_TRAFFIC, _GETS_NO_TRAFFIC),
}


def explain_other(finding: Finding) -> dict[str, str]:
    """For a token, a check, a node or a record of Nomad's registry. Its verdict has the evidence."""
    if finding.reason in NO_TRAFFIC:
        return {"kind": finding.kind, "rule": _GETS_NO_TRAFFIC[0], "would_change": _GETS_NO_TRAFFIC[1]}
    rule = WORDS[finding.kind].rule
    braked = finding.reason in {Reason.PAUSED, Reason.BREAKER, Reason.EXCLUDED, Reason.NOT_ENABLED}
    change = RULES[finding.reason][1] if braked else "it is removed once the rule holds"
    return {
        "kind": finding.kind,
        "rule": rule,
        "would_change": _NEXT_PASS if finding.verdict is Verdict.REMOVE else change,
    }


def explain(finding: Finding, evidence: Evidence) -> dict[str, str]:
    rule, change = RULES[finding.reason]
    return {
        "owner": owner_of(finding.id)[0],
        "nomad": _nomad(finding, evidence),
        "client": _client(finding, evidence),
        "agent": _agent(finding, evidence),
        "catalog": _catalog(finding, evidence),
        "host": _host(finding, evidence),
        "rule": rule,
        "would_change": change,
    }


def _nomad(finding: Finding, evidence: Evidence) -> str:
    view = evidence.observation.nomad
    if not finding.allocation:
        if owner_of(finding.id)[0] is not Owner.NOMAD_AGENT:
            return "does not apply: the ID names no allocation"
        if isinstance(view.nodes, Unknown):
            return f"unknown: {view.nodes}"
        clients = [f"{c.name} is {c.status} at {c.http_addr}" for c in (evidence.link.clients if evidence.link else ())]
        return "; ".join(f"its client {client}" for client in clients) or "has no client on this node"
    read = view.allocation(finding.allocation)
    if isinstance(read, Unknown):
        return f"unknown: {read}"
    if isinstance(read, Absent):
        return f"does not know allocation {finding.allocation}"
    allocation, node = read.value, view.known_nodes.get(read.value.node_id)
    tense = "was last reported" if view.state_of(allocation.id) is AllocationState.LOST else "is"
    said = [
        f"allocation {allocation.id} of job {allocation.job_id} (namespace {allocation.namespace}) "
        f"is {allocation.client_status}, and desired to {allocation.desired_status}",
        *(f"task {name} {tense} {task.state}" for name, task in sorted(allocation.task_states.items())),
        *([f"node {node.name} is {node.status}"] if node else []),
    ]
    return "; ".join(said)


def _agent(finding: Finding, evidence: Evidence) -> str:
    if not evidence.local:
        if finding.entry and finding.entry.registration.mark:
            return "has not erased the mark on the catalog's copy"
        return f"was not asked: only node scope on {finding.node} can ask it"
    if finding.entry and Layer.AGENT in finding.entry.layers:
        return "holds it"
    read = evidence.node.on_agent.get(finding.id)
    return "does not hold it" if isinstance(read, Absent) else f"unknown: {read or 'its API cannot name this ID'}"


def _catalog(finding: Finding, evidence: Evidence) -> str:
    node = evidence.node
    if finding.entry is None or Layer.CATALOG not in finding.entry.layers:
        return "does not have it" if node.whole else "unknown: it could not be read"
    if node.dead_since is not None:
        gossip = "'s serfHealth is critical" if node.dead_since else " has no serfHealth and is no member"
        return f"has it at {finding.entry.address}; the node{gossip}"
    if node.failing is None:
        return f"has it at {finding.entry.address}; its checks could not be read"
    if node.maintenance.keys() & {"", finding.id}:
        return f"has it at {finding.entry.address}; maintenance mode hides it"
    health = "one of its checks is critical" if finding.id in node.failing else "no check is critical: it is offered"
    return f"has it at {finding.entry.address}; {health}"


def _client(finding: Finding, evidence: Evidence) -> str:
    has = evidence.client_has(finding.allocation) if finding.allocation else None
    if has is None and evidence.link and not evidence.link.ready:
        return "cannot be asked: no client on this host is ready"
    if has is None:
        return "was not asked"
    return f"unknown: {has}" if isinstance(has, Unknown) else f"{'has' if has.value else 'lacks'} the allocation"


def _host(finding: Finding, evidence: Evidence) -> str:
    if not evidence.local:
        sign = evidence.host.sign_of_life(finding.allocation or "")
        return sign.value if isinstance(sign, Found) and sign.value else "was not checked"
    return "; ".join(filter(None, (_port(finding, evidence), _processes(finding, evidence))))


def _port(finding: Finding, evidence: Evidence) -> str:
    if finding.entry is None or not finding.entry.address.port:
        return "the entry has no port to check"
    address, host = finding.entry.address, evidence.observation.host
    if isinstance(host.ports, Unknown):
        return f"unknown: {host.ports}"
    if address.host not in host.reachable:
        return f"does not have the address {address.host}"
    serves = evidence.host.serves_at([address]) == Found(True)
    return f"serves on port {address.port}" if serves else f"has no socket on port {address.port}"


def _processes(finding: Finding, evidence: Evidence) -> str:
    table = evidence.observation.host.processes
    if not finding.allocation or table is NOT_SCANNED:
        return ""
    if isinstance(table, Unknown):
        return str(table)
    if processes := evidence.host.processes.of(finding.allocation):
        first = min(map(pid_of, processes))
        more = f" and {len(processes) - 1} more" if len(processes) > 1 else ""
        return f"runs its tasks, as PID {first}{more}"
    if isinstance(doubt := evidence.host.processes.none_runs(finding.allocation), Unknown):
        return f"shows no task of it, but {doubt}"
    left = ", only an executor or a mount" if finding.allocation in table.value.traces else ""
    return f"shows no task of it{left}" + ("; no Nomad client runs here" if evidence.host.no_client else "")
