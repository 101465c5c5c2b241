"""Whether the catalog, or Nomad's registry, has the instance. If not, what Consul would refuse in the job."""

import re
from collections.abc import Iterator

from reconciler.model.address import WILDCARDS
from reconciler.model.finding import Reason, Verdict
from reconciler.model.jobs.job import MAX_META_PAIRS, MAX_META_VALUE, Service
from reconciler.model.traffic import Instance, Result, State
from reconciler.plan.traffic.results import changing, not_checked, ok, one_line

_META_KEY = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_RESERVED = "consul-"
_STILL_FOUND = {Reason.SERVICE_DIFFERS, Reason.SERVICE_UNDECLARED}
_NO_REMARK = {Reason.ALLOCATION_LIVE, Reason.NOT_OURS, Reason.NOMAD_AGENT, Reason.TASK_RUNNING, Reason.DECLARED_JOB}


def registration_step(instance: Instance) -> Result:
    finding, declared = instance.finding, instance.declared
    where = "the catalog" if instance.in_consul else "Nomad's registry"
    missing = instance.judged and finding.reason is Reason.NOT_REGISTERED
    if missing and declared and (refusal := next(_refusals(declared.service), None)):
        cause = f"Consul refuses what its job declares: {refusal}"
        return Result(State.FAILS, cause, Reason.REGISTRATION_REFUSED, "correct that in the job", certain=True)
    if instance.judged and finding.reason not in _NO_REMARK:  # The pass's own finding.
        said = f"{finding.verdict} ({finding.reason}): {finding.detail}"
        if finding.reason in _STILL_FOUND or (finding.reason is Reason.EXCLUDED and instance.listed):
            return ok(said)
        return not_checked(said) if finding.verdict is Verdict.HOLD and not finding.stale else Result(State.FAILS, said)
    if instance.listed is None:
        return not_checked(f"{where} could not be read")
    return ok(f"{where} has it") if instance.listed else changing(f"{where} does not have it yet")


def _refusals(service: Service) -> Iterator[str]:
    """Nomad accepts all of these. A variable that is left may have had any value."""
    meta = {**service.meta, "external-source": "nomad"}
    if len(meta) > MAX_META_PAIRS:
        yield f"`meta` has {len(meta)} pairs with the one that Nomad adds, and the limit is {MAX_META_PAIRS}"
    for key, value in meta.items():
        if "${" not in key and not _META_KEY.fullmatch(key):
            yield f'the meta key "{one_line(key)}" is not 1 to 128 letters, digits, `_` and `-`'
        if key.startswith(_RESERVED):
            yield f'the meta key "{one_line(key)}" begins with `{_RESERVED}`, which is reserved'
        if "${" not in value and len(value.encode(errors="replace")) > MAX_META_VALUE:
            yield f'the value of the meta key "{one_line(key)}" is longer than {MAX_META_VALUE} bytes'
    if service.address.strip("[]") in WILDCARDS:
        yield f"its address is {service.address}, which nobody can connect to"
    for name, address in service.tagged_addresses.items():
        if address.strip("[]") in WILDCARDS:
            yield f'its tagged address "{one_line(name)}" is {address}, which nobody can connect to'
    if service.weights and not (1 <= service.weights.passing <= 65535 and 0 <= service.weights.warning <= 65535):
        yield "`weights` must be at most 65535, and at least 1 for `passing`"
