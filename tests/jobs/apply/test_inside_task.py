"""A command from a Nomad job runs inside its task, with no more than the task has. Real Docker and `exec`."""

import sys

import pytest

from reconciler.host import enter_task
from tests.support.sandbox.docker import BUSYBOX
from tests.support.sandbox.jobs import shaped_job


@pytest.mark.full
def test_the_command_has_the_tasks_files_and_user_but_no_capability_and_sees_no_other_process(new_sandbox):
    box = new_sandbox(containers=True)
    for shape, uid in (("bridge", "0"), ("exec", "65534")):
        [allocation] = box.run_job(shaped_job(shape))
        folder = box.host.nomad.data_dir / "alloc" / allocation["ID"] / "server"

        def inside(script, folder=folder):
            argv = [
                sys.executable,
                "-I",
                "-S",
                enter_task.__file__,
                str(folder),
                BUSYBOX,
                "sh",
                "-c",
                f"{script}; true",
            ]
            return box.host.machine.run(*argv).strip()

        assert inside(f"{BUSYBOX} cat /local/index.html") == allocation["ID"]
        assert inside(f"{BUSYBOX} id -u; echo $$").split() == [uid, "1"]
        assert inside(f"{BUSYBOX} ls {box.folder} 2>/dev/null") == ""
        for privileged in ("mount -t tmpfs none /local", "chroot / /bin/busybox true", "chown 7 /local/index.html"):
            assert inside(f"{BUSYBOX} {privileged} 2>/dev/null || echo refused") == "refused"
        assert inside(f"{BUSYBOX} ls /proc/self/exe 2>/dev/null") == ""
