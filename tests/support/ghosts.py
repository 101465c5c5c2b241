"""A catalog ghost with one of Nomad's IDs, on a host whose Nomad client runs."""


def make_nomad_ghost(box, entry, service, **fields):
    """The entry passes through the agent, where Nomad's own sweep would take it."""
    box.host.nomad.pause()
    try:
        box.consul.make_ghost(box.host.consul, entry, service, **fields)
    finally:
        box.host.nomad.resume()
    return entry
