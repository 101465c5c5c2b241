"""Whether the state file can be used."""

import os

from reconciler.doctor.check import CheckResult, ok, warning
from reconciler.model.read import Absent, Unknown
from reconciler.state.database import Database

_NAME = "state"


def check_state(database: Database) -> CheckResult:
    path = database.path
    read = database.read(lambda connection: connection.execute("SELECT count(*) FROM journal").fetchone()[0])
    if isinstance(read, Unknown):
        return warning(_NAME, read.cause, read.fix)
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    writable = {folder: folder.is_dir() and os.access(folder, os.W_OK)}
    writable[path] = not path.exists() or os.access(path, os.W_OK)
    if blocked := next((place for place, may in writable.items() if not may), None):
        detail = f"{blocked} cannot be written, so the journal and what is remembered across runs are lost"
        return warning(_NAME, detail, "use another user, or another --state-dir")
    content = "does not exist yet" if isinstance(read, Absent) else f"can be used; records in the journal: {read.value}"
    return ok(_NAME, f"{path} {content}")
