"""Which tasks really serve, read as root from each process's environment, which the product's user cannot read."""


def living_tasks(sandbox):
    """The PIDs of each allocation's one task, which serves for as long as it lives."""
    return {key: pids for host in sandbox.hosts for key, pids in host.tasks().items()}


def allocation_of(entry):
    return entry.removeprefix("_nomad-task-")[:36] if entry.startswith("_nomad-task-") else None


def declared_entries(allocation):
    """The IDs that Nomad gives a whole allocation's services in Consul."""
    (group,) = (group for group in allocation["Job"]["TaskGroups"] if group["Name"] == allocation["TaskGroup"])
    owners = {f"group-{group['Name']}": group} | {task["Name"]: task for task in group["Tasks"]}
    return {
        f"_nomad-task-{allocation['ID']}-{name}-{service['Name']}-{service['PortLabel']}"
        for name, owner in owners.items()
        for service in owner["Services"] or ()
        if service["Provider"] != "nomad"
    }


def is_wanted(allocation):
    """Nomad means it to run."""
    active = ("pending", "running", "unknown")
    return bool(allocation) and allocation["DesiredStatus"] == "run" and allocation["ClientStatus"] in active


def has_ended(allocation):
    states = {task["State"] for task in ((allocation or {}).get("TaskStates") or {}).values()}
    return bool(allocation) and allocation["ClientStatus"] in ("complete", "failed") and states <= {"dead"}
