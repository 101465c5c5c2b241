"""Runs a template's `validate` command on a copy of the new text, where the task's own paths resolve.

A command from a job file on this host is root's, and runs on the host. One from the Nomad job runs inside the task.
"""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reconciler.host import enter_task
from reconciler.host.child_processes import User, run
from reconciler.jobs.drivers.users import find_user
from reconciler.jobs.templates.language.limits import VALIDATE_SECONDS
from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.render.destination import Destination
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.jobs.templates.render.task_folder import TaskFolder
from reconciler.model.jobs.declared_task import Template
from reconciler.model.read import Fault, Found, Unknown

# The host's files, with the task's three folders at the top as in its container.
_WITH_TASK_FOLDERS = """
set -e; root=$1 task=$2; shift 2
mount -t tmpfs none "$root"
mkdir "$root/local" "$root/secrets" "$root/alloc"
for each in /*; do
  if [ -e "$root$each" ]; then continue
  elif [ -L "$each" ]; then cp -P "$each" "$root"
  elif [ -d "$each" ]; then mkdir "$root$each"; mount --rbind "$each" "$root$each"
  fi
done
for each in local secrets ../alloc; do mount --rbind "$task/$each" "$root/${each#../}"; done
exec chroot "$root" "$@"
"""


class ValidationFailed(TemplateError):
    """`validate` refused the text. Its output may quote that text, so the message leaves the output out."""

    def __init__(self, refusal: str, printed: str) -> None:
        super().__init__(f"{refusal}; `render --dry-run` shows what it printed")
        self.refusal, self.printed = refusal, printed


async def validate(output: OutputFile, template: Template, content: bytes, *, dry_run: bool) -> None:
    """`template` has the file's mode. Raises TemplateError and OSError."""
    place = output.task_folder
    if template.validate and (place or dry_run):  # The task could swap a copy in its folder for any file.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # A secret must stay off the disk.
            copy = Destination(Path(folder, output.destination.path.name))
            staged = await asyncio.to_thread(copy.stage, content, replace(template, uid=None, gid=None))
            prefix = await _in_sight_of(place, Path(folder)) if place else []
            await _run(output, prefix, template.validate, str(staged))
    elif template.validate or (place and place.validate):
        file = output.destination
        staged = await asyncio.to_thread(lambda: file.stage(content, template, file.read()))
        try:
            if place and dry_run:
                await _in_task(output, place, staged)
            elif place:
                await _keeping_refusal(output, template, place, staged)
            else:
                await _run(output, [], template.validate, str(staged))
        finally:
            file.discard(staged)


async def _in_sight_of(place: TaskFolder, scratch: Path) -> list[str]:
    unshare = ["unshare", "--mount", "--"]
    if place.isolated and isinstance(able := await run([*unshare, "true"], VALIDATE_SECONDS), Found) and able.value.ok:
        return [*unshare, "sh", "-c", _WITH_TASK_FOLDERS, "sh", tempfile.mkdtemp(dir=scratch), place.path]
    return ["env", "-C", place.path, "--"]


async def _in_task(output: OutputFile, place: TaskFolder, staged: Path) -> None:
    if place.isolated:
        top = place.path if staged.is_relative_to(place.path) else place.allocation_folder
        prefix, path = [sys.executable, "-I", "-S", enter_task.__file__, place.path], f"/{staged.relative_to(top)}"
    else:
        prefix, path = ["env", "-C", place.path, "--"], str(staged)
    await _run(output, prefix, place.validate, path, None if place.isolated else await _user_of(place))


async def _keeping_refusal(output: OutputFile, template: Template, place: TaskFolder, staged: Path) -> None:
    """What the command prints may quote the file, so it goes only where the file is, with the file's mode."""
    path = output.destination.path
    printed = Destination(path.with_name(f".{path.name}.refused"), place.allocation_folder)
    try:
        await _in_task(output, place, staged)
    except ValidationFailed as error:
        printed.replace_with(await asyncio.to_thread(printed.stage, error.printed.encode(), template))
        where = f"{output.allocation[:8]} {printed.path.relative_to(place.allocation_folder)}"
        raise TemplateError(f"{error.refusal}; `nomad alloc fs {where}` shows what it printed") from None


async def _user_of(place: TaskFolder) -> User | None:
    """A `raw_exec` task runs as its `user`, or else as the Nomad client's."""
    user = await find_user(place.user or str(Path(place.allocation_folder).stat().st_uid))
    if isinstance(user, Unknown):
        raise TemplateError(f"{place.name}: validate: {user}")
    return user.value


async def _run(
    output: OutputFile, prefix: Sequence[str], command: Sequence[str], path: str, user: User | None = None
) -> None:
    # An allocation's environment is chosen by whoever submits the job, and could hold PATH or LD_PRELOAD.
    target, origin = output.targets[-1], output.template.origin
    env = {n: v for n, v in target.variables.values.items() if not target.allocation or n.startswith("NOMAD_")}
    if enters := enter_task.__file__ in prefix:
        env = {
            enter_task.PREFIX + name: value for name, value in target.variables.values.items() if name.isidentifier()
        }
    result = await run([*prefix, *command, path], VALIDATE_SECONDS, env, user=user)
    if isinstance(result, Unknown):
        raise TemplateError(f"{origin}: validate: {result}")
    if enters and result.value.code == enter_task.NO_PROCESS:
        if output.task_folder and not output.task_folder.runs:
            return  # It may be down for its present file, and would never get another.
        down = Unknown(Fault.UNREACHABLE, "validate waits for the task, because none of its processes can be seen")
        raise TemplateError(f"{origin}: {down}", down)
    if prefix and result.value.code in {enter_task.CANNOT_RUN, 126, 127}:
        raise TemplateError(f"{origin}: validate: cannot run {command[0]}; check its path, and that the daemon is root")
    if not result.value.ok:
        cause = f"{origin}: validate refused the new text: {command[0]} {result.value.ending}"
        raise ValidationFailed(cause, result.value.output)
