"""What can be observed of an allocation and its host. The proofs for its entries and records are made of these."""

from enum import Enum, auto


class Fact(Enum):
    HOST_STOPPING = auto()  # The shutdown hook runs, and systemd says that the host is going down.
    # Nomad's leader.
    FINISHED = auto()
    LIVE = auto()
    STOPPING = auto()  # Live, and told to stop.
    GIVEN_UP = auto()  # Lost, or not found on a linked node.
    UNDECLARED = auto()  # Its job does not declare this service.
    TASK_ENDED = auto()  # The tasks behind this entry are dead.
    # The host's agents.
    AGENT_LACKS = auto()
    MARK_STAYED = auto()  # Cluster scope: the agent has synced with the catalog, and left the entry's mark there.
    CLIENT_LACKS = auto()
    # The host.
    EARLIER_BOOT = auto()  # It had entries here in an earlier boot, and no client was seen in this one.
    NO_CLIENT = auto()  # No process may be this host's Nomad client, and nothing listens at its address.
    NO_SIGN_OF_LIFE = auto()  # None of its processes or ports was found.
    NO_TASK_RUNS = auto()  # The process table would surely show its tasks, and there is no sign of life.
    TASK_DIED = auto()  # The same of the tasks behind this one entry, and they had started.
    NO_TRACE = auto()  # The process table has no executor or mount of it either, and its ports are closed.
    CLOSED_BEFORE_NOMAD = auto()  # In the `startup` hook, its ports and its client's are closed.
    HOST_GONE = auto()  # Consul's gossip does not have it alive, and no Nomad client is ready or answers on it.
