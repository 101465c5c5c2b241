"""One service: the way of a request to each of its instances, and how many take traffic."""

from collections.abc import Iterator, Sequence
from typing import Any

from reconciler.model.plural import plural
from reconciler.plan.traffic.way import Way, is_offered


def heading(way: Way) -> str:
    finding, address = way.instance.finding, way.instance.address
    at = f" at {address}" if address and address.port else ""
    whose = f"allocation {finding.allocation[:8]}" if finding.allocation else f"entry {finding.id}"
    return f"{finding.service} on {finding.node or 'an unknown node'}{at}, {whose}"


def step_rows(way: Way) -> Iterator[list[str]]:
    for name, result in way.steps.items():
        yield [result.state, name, result.text]
        if result.output:
            yield ["", "", f"output: {result.output}"]
        if result.cure:
            yield ["", "", f"fix: {result.cure}"]


def summary(ways: Sequence[Way]) -> str:
    taking = sum(way.takes_traffic is True for way in ways)
    unseen = [way for way in ways if way.takes_traffic is None]
    failing = [way.instance for way in ways if way.failures and is_offered(way.instance)]
    offered = sum(instance.in_consul for instance in failing)
    verb = "takes" if taking == 1 or len(ways) == 1 else "take"
    total = plural(len(ways), "instance")
    if len(unseen) == len(ways):
        said = [f"{len(unseen)} of {total} may take traffic: nothing fails, but not every step was checked."]
    else:
        said = [f"{taking} of {total} {verb} traffic."]
        said += [f"{len(unseen)} more may: nothing fails, but not every step was checked."] if unseen else []
    if offered:
        said.append(f"{offered} {'is' if offered == 1 else 'are'} listed as healthy, although a step fails.")
    if len(failing) > offered:
        said.append(f"Nomad's registry still hands out {len(failing) - offered}, although a step fails.")
    return " ".join(said)


def way_json(way: Way) -> dict[str, Any]:
    finding, address = way.instance.finding, way.instance.address
    steps = [
        {"step": name, "state": r.state, "detail": r.text, "reason": r.reason, "fix": r.cure, "output": r.output}
        for name, r in way.steps.items()
    ]
    who = {"kind": finding.kind, "node": finding.node, "id": finding.id, "allocation": finding.allocation}
    return who | {"address": address and str(address), "takes_traffic": way.takes_traffic, "steps": steps}
