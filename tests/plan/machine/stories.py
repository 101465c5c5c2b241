"""Short runs of the machine that random steps would reach only now and then."""

# A task runs, and its entry must stay.
MUST_STAY = {
    "it just runs": "node, start docker none, wait 121",
    "it just runs, in cluster scope": "cluster, start docker none, wait 121",
    "it is renamed before its client hears": "node, start docker none, rename",
    "it waits out its shutdown delay": "node, leak catalog, start docker none lingers, stop, wait 1, wait 121",
    "its client is cut off": "node, hide, start docker udp-nat, partition, wait 30, wait 121",
    "its client is cut off, in cluster scope": "cluster, start docker none, partition, wait 30, wait 121",
    "its client has crashed": "node, hide, start docker udp-nat, crash_client, wait 30, wait 121",
    "its client has crashed, and it may hide": (
        "node, sleep, start raw_exec none, kill_executor, crash_client, wake, wait 30, wait 121"
    ),
    "its client has started after a reboot": "node, hide, start docker udp-nat, sleep, reboot, start_client, wake",
    "its client has crashed after a reboot": "node, start docker none, sleep, reboot, start_client, crash_client, wake",
    "its client is wiped": "node, start docker none, wipe_client, wait 1, wait 121",
    "its client is wiped, and nothing can look": "node, hide, start docker none, wipe_client, wait 1, wait 121",
    "its client is wiped, and its port answers": "cluster, start docker nat, wipe_client, wait 1, wait 121",
    "both agents have died beside a UDP task": (
        "cluster, start docker udp, crash_client, lose_gossip, wait 30, wait 121, wait 121"
    ),
    "the servers are rebuilt": "node, hide, start docker udp-nat, restore, wait 1, wait 121",
    "the servers are rebuilt, in cluster scope": "cluster, start docker none, restore, wait 1, wait 121",
    "the servers are rebuilt, and it hides": "node, start kata none, restore, wait 1, wait 121",
    "its client disowns it, and its agent has it": "cluster, start docker none, restore, wait 1, disown, wait 121",
    "its agent has it, and cannot write": "cluster, start docker none, revoke_token, restore, wait 1, disown, wait 121",
    "its agent has it, and writes one check": (
        "cluster, start docker none, restore, wait 1, disown, wait 121, flap_client_check, wait 31"
    ),
    "its agent cannot write it, and its client has it": (
        "cluster, start docker none, revoke_token, renew client-too, restore, wait 1"
    ),
    "its agent cannot write it, and its client has just lost it": (
        "cluster, start docker none, revoke_token, renew client-too, restore, wait 1, wait 121, wait 110, "
        "wipe_client, wait 10, wait 31"
    ),
    "its agent has dropped it, and its port answers": "cluster, leak catalog, start docker nat, wipe_client, wait 61",
    "both agents have crashed, and its port answers": (
        "cluster, start docker nat, crash_client, lose_gossip, wait 30, wait 121"
    ),
    "its Consul agent alone is dead": "cluster, start docker none, lose_gossip, wait 121",
    "Nomad waits for its host": "cluster, start docker none waits, partition, lose_gossip, wait 30, wait 121",
    "its node is purged while Nomad waits": (
        "cluster, start docker none waits, partition, wait 30, collect_nodes, wait 121"
    ),
    "it is another cluster's": "foreign, start docker none, crash_client, wait 121",
    "it is another cluster's, in cluster scope": "cluster, start docker none @2, lose_gossip @2, wait 121",
    "its socket is closed": "node, hide, start raw_exec tcp, close_socket, wait 121",
    "its socket is closed, and it is stopping": (
        "node, hide, start raw_exec tcp lingers, stop, close_socket, wait 1, wait 121"
    ),
    "its Consul agent is dead, and the token blind": (
        "cluster, start docker none, lose_gossip, fail nomad-token, wait 121"
    ),
    "its socket is closed for a moment": "node, hide, start raw_exec tcp, partition, wait 30, close_socket, restart",
    "its socket is closed in its shutdown delay": (
        "node, hide, leak catalog, start raw_exec tcp lingers, stop, wait 1, close_socket, kill"
    ),
    "its Consul agent is dead after a restore": "cluster, start docker nat, restore, wait 1, lose_gossip, wait 121",
    "its client came and went unseen": "node, hide, start docker none, sleep, reboot, start_client, crash_client, wake",
    "its runtime hides it, and its client is wiped": "node, start kata none, wipe_client, wait 1, wait 121",
    "a list comes back empty": "node, start raw_exec none, kill_executor, fail consul-token, mend, wipe_client",
    "it is an orphan that was seen": "node, start raw_exec none, kill_executor, wipe_client, wait 1, wait 121",
    "it is an orphan, and the state is lost": "node, start raw_exec none, kill_executor, lose_state, wipe_client",
    "it restarted, and is an orphan": "node, start raw_exec none, sleep, restart, kill_executor, crash_client, wake",
    "it is an orphan whose port was given away": (
        "node, sleep, start raw_exec tcp, kill_executor, wipe_client, wait 1, start docker nat old-port, wake"
    ),
    "it is disowned, and nothing can look": "node, hide, start docker udp-nat, restore, wait 1, disown, wait 121",
    "its client disowns it, and its runtime hides it": "node, sleep, start kata none, restore, wait 1, disown, wake",
    "its client ran unseen after a reboot": (
        "node, start docker udp-nat, hide, sleep, reboot, start_client, crash_client, wake"
    ),
    "its client is on another machine": "node, share_agent, start docker nat, crash_client, wait 30, wait 121",
    "that machine's client is wiped": "node, share_agent, start docker nat, wipe_client, wait 1, collect, wait 121",
    "only the catalog has it, and it serves": "node, leak catalog, start docker nat, wipe_client, wait 61",
    "its client is about to start it": "node, start docker none, sleep, reboot, partition, start_client, wake, wait 0",
}

# Its entry is stale, and must go. The reason is the one that removes it.
MUST_GO = {
    "its host shuts down": ("node, start docker none, shut_down", "host_stopping"),
    "it has finished": ("node, start docker none, stop", "allocation_finished"),
    "its host has rebooted": ("node, start raw_exec none, reboot", "host_rebooted"),
    "its old name is left": ("node, leak catalog, start docker none, rename", "service_undeclared"),
    "it is purged, and a ghost": ("node, hide, leak catalog, start docker none, purge", "catalog_ghost"),
    "it is purged": ("node, start docker none, purge", "allocation_forgotten"),
    "it is purged, and its bridge address is silent": (
        "node, sleep, start docker bridge, purge, wait 1",
        "allocation_forgotten",
    ),
    "it is purged, in cluster scope": ("cluster, leak catalog, start docker none, purge", "allocation_forgotten"),
    "it is an old ghost, and its agent writes another entry": (
        "cluster, start docker none, revoke_token, renew, purge, wait 1, wait 121, start docker none",
        "allocation_forgotten",
    ),
    "only its port shows the reboot": (
        "node, hide, start docker nat, reboot, start_up",
        "host_rebooted",
    ),
    "it dies after its client": ("node, start docker bridge, crash_client, kill", "task_dead"),
    "it dies beside an older orphan": ("node, nohup, start raw_exec none, crash_client, kill", "task_dead"),
    "it dies in a cgroup": ("node, use_cgroups, sleep, start raw_exec none, nohup, crash_client, kill", "task_dead"),
    "it dies in a partition": ("node, start docker bridge, partition, wait 30, kill, wait 121", "allocation_quiet"),
    "it stops, and the servers never hear": (
        "node, sleep, leak catalog, start docker none lingers, stop, wait 1, hang_reports, kill",
        "allocation_quiet",
    ),
    "its dead host is purged while Nomad waits": (
        "cluster, start docker none waits, power_cut, wait 30, collect_nodes, lose_state",
        "host_dead",
    ),
    "its host dies": ("cluster, start docker none, power_cut, lose_serf_health", "host_dead"),
}

# A task runs, and its entry goes all the same. The name is the limit's.
LIMITS = {
    "behind_a_partition": "cluster, start docker nat, partition, wait 30, lose_gossip, wait 121",
}

# A task runs, and a limit comes to cover it. Its entry must not go until that has lasted for the grace period.
NOT_YET = {
    "its port closes late, on a dead host": (
        "cluster, start docker nat, crash_client, lose_gossip, wait 30, wait 121, close_socket, wait 121"
    ),
    "its Consul agent was back between two passes": (
        "cluster, start docker none, crash_client, lose_gossip, wait 30, wait 100, "
        "sleep, heal, lose_gossip, wake, wait 30, wait 121"
    ),
}
