"""What the steps share: their results, and their words for times and commands."""

import re
import shlex
from datetime import UTC, datetime

from reconciler.model.allocation import Allocation
from reconciler.model.traffic import Result, State

_MAX_QUOTED = 300  # Characters.
_URL_SECRETS = re.compile(r"""://(?:[^\s/]*@)?([^\s?"']*)(?:\?[^\s"']*)?""")


def ok(text: str) -> Result:
    return Result(State.OK, text)


def changing(text: str) -> Result:
    return Result(State.CHANGING, text)


def not_checked(why: object) -> Result:
    return Result(State.NOT_CHECKED, str(why))


def moment(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def one_line(text: str) -> str:
    """Other people's text. Nomad quotes an artifact's URL, whose password or query may be a secret."""
    words = _URL_SECRETS.sub(r"://\1", " ".join(text[: 10 * _MAX_QUOTED].split()))
    return words if len(words) <= _MAX_QUOTED else f"{words[:_MAX_QUOTED]}…"


def alloc_command(verb: str, allocation: Allocation, *more: str) -> str:
    words = ["nomad", "alloc", *verb.split(), "-namespace", allocation.namespace, allocation.id, *more]
    return f"`{shlex.join(words)}`"
