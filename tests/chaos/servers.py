"""Requests to servers of which any may be down, paused or out of connections."""

from dataclasses import replace

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import SandboxError, until


def with_retries(action):
    """An agent that has just come back, or a cluster that has just lost its leader, may need a while."""
    return until(lambda: [action()], "an agent to take a request", timeout=300, interval=0.5, tolerate=(SandboxError,))[
        0
    ]


def leader_or_any(cluster):
    """Other faults may keep a leader from being elected, or from saying so."""
    try:
        return until(cluster.current_leader, "a leader", timeout=8, interval=0.5)
    except SandboxError:
        return (cluster.reachable or cluster.servers)[0]


def read(cluster, path):
    """The leader's answer, through the first server that passes it on. 404 is an answer too."""
    for server in cluster.reachable or cluster.servers:
        try:
            return replace(server.api, timeout=3).get(path)
        except ApiError as error:
            if error.status == 404:
                raise
            failure = error
    raise failure


def revoke(cluster, token):
    def attempt():
        try:
            cluster.revoke(token)
        except ApiError as error:
            # An earlier attempt, whose answer was lost, has deleted it.
            if not any(words in str(error) for words in ("not found", "nonexistent")):
                raise

    with_retries(attempt)
