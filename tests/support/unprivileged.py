"""Runs a command inside a machine as a hardened unit would: as a plain user, in a mount namespace of its own."""

import compileall
import os
import pwd
import shlex
import stat
import subprocess
from functools import cache
from pathlib import Path

BOOT_ID = "/proc/sys/kernel/random/boot_id"
# Not `nobody`: `exec` tasks run as that, and a user may read more about its own processes.
USER = pwd.getpwnam("daemon")


def give(folder):
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, USER.pw_uid, USER.pw_gid)


@cache
def folders_of(python):
    """An interpreter's virtual environment and installation."""
    script = "import sys; print(sys.prefix); print(sys.base_prefix)"
    return subprocess.run([python, "-I", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()


@cache
def compile_source(source):
    """The user cannot write bytecode, and would compile the product at every start."""
    compileall.compile_dir(Path(source) / "reconciler", quiet=2)


def command(argv, *, reveal, boot_file, hidepid, cwd):
    """The user can reach the folders in `reveal`, even below one that is closed to it, such as /root."""
    steps = [["mount", "-t", "proc", "-o", "hidepid=invisible", "proc", "/proc"]] if hidepid else []
    steps.append(["mount", "--bind", boot_file, BOOT_ID])
    for closed, folders in _by_closed_parent(reveal).items():
        # The working directory stays on what the new mount covers.
        steps += [["cd", closed], ["mount", "-t", "tmpfs", "-o", "mode=755", "open", closed], ["mkdir", "-p", *folders]]
        steps += [["mount", "--no-canonicalize", "--bind", folder.relative_to(closed), folder] for folder in folders]
    script = " && ".join(["umask 022", *(shlex.join(map(str, step)) for step in [*steps, ["cd", cwd]]), 'exec "$@"'])
    drop = [f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups", "--no-new-privs"]
    drop += ["--inh-caps=-all", "--bounding-set=-all"]
    return ["unshare", "--mount", "--propagation=slave", "sh", "-c", script, "sh", "setpriv", *drop, *argv]


def _by_closed_parent(folders):
    found = {}
    for folder in sorted({Path(folder).resolve() for folder in folders}):
        closed = [parent for parent in folder.parents if not parent.stat().st_mode & stat.S_IXOTH]
        if closed:
            found.setdefault(closed[-1], []).append(folder)
    return found
