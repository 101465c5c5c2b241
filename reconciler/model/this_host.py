"""Which of Consul's and Nomad's nodes this host is. It is decided once, and handed to whatever acts on the host."""

from dataclasses import dataclass

from reconciler.model.read import Fault, FoundOrUnknown, Unknown


@dataclass(frozen=True, slots=True)
class ThisHost:
    # The name of the Consul node whose agent runs here.
    consul_node: FoundOrUnknown[str] = Unknown(Fault.LOCAL, "this host's Consul agent was not looked for")
    nomad_nodes: frozenset[str] = frozenset()  # The IDs of the Nomad nodes whose clients run, or ran, here.

    @property
    def clash(self) -> Unknown | None:
        """Set if another agent has this one's node name, so that the node's entries may be another host's."""
        read = self.consul_node
        return read if isinstance(read, Unknown) and read.fault is Fault.CLASH else None
