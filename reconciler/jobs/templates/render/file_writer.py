"""Validates and writes one file, and records that its task must be told. After any error the old file stays."""

import asyncio
import errno
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from reconciler.config.files import Stamp
from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.render.destination import Existing
from reconciler.jobs.templates.render.file_renderer import Rendered
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.jobs.templates.render.overwrites import Overwrites
from reconciler.jobs.templates.render.pending_changes import PendingChanges
from reconciler.jobs.templates.render.validation import validate
from reconciler.model.jobs.declared_task import Template


class FileWriter:
    def __init__(self, pending: PendingChanges, replaced: Callable[[OutputFile], None] = lambda _: None) -> None:
        """`replaced` is called when the file gets new content."""
        self._pending, self._replaced = pending, replaced
        self.last: Rendered | None = None  # What this process last left in the file.
        self.lock = asyncio.Lock()  # Held by whoever reads or writes the file.
        self.overwrites = Overwrites()
        self._has_existed = False
        self._mode: int | None = None  # Of the file, when it last existed.
        self._checked: Stamp | None = None

    def with_mode(self, output: OutputFile, rendered: Rendered, old: Existing | None) -> Template:
        """Without `perms`, no mode is widened. A new file in Nomad's private folder is for a task of any user."""
        if old and old.content is not None:
            self._mode = stat.S_IMODE(old.status.st_mode) & 0o644
        new = 0o600 if rendered.has_secrets and not output.task_folder else 0o644
        modes = (output.template.perms, self._mode, new)
        return replace(output.template, perms=next(mode for mode in modes if mode is not None))

    async def write(self, output: OutputFile, rendered: Rendered) -> bool:
        """Returns whether the content changed. Raises TemplateError."""
        try:
            async with self.lock:
                changes = await self._write(output, rendered)
                self.last, self._checked = rendered, None
        except OSError as error:
            raise unwritable(output, error) from None
        return changes

    async def disturbed(self, output: OutputFile) -> bool:
        """Whether the file has changed since the last look, and is no longer as it was written."""
        if self.last is None or not output.targets or self.lock.locked():
            return False
        async with self.lock:
            before, self._checked = self._checked, await asyncio.to_thread(output.destination.stamp)
            if before == self._checked:
                return False
            with suppress(OSError):
                found = await asyncio.to_thread(output.destination.read)
                return not (found and found.matches(self.last.content, self.with_mode(output, self.last, found)))
        return True

    async def put_back(self, output: OutputFile) -> None:
        """While a template fails, Nomad may write its first version over the last good file."""
        if output.task_folder and self.last and not output.problem:
            with suppress(TemplateError):
                await self.write(output, self.last)

    def tell_again(self, output: OutputFile) -> None:
        self._record(output)
        self._replaced(output)

    async def _write(self, output: OutputFile, rendered: Rendered) -> bool:
        file, content = output.destination, rendered.content
        old = await asyncio.to_thread(file.read)
        template = self.with_mode(output, rendered, old)
        if output.owner:
            self._pending.remove_with_allocation(template.destination, output.owner)
        self._has_existed |= old is not None
        changes = old is None or old.content != content
        if output.task_folder and old and changes and self.last and old.content != self.last.content:
            self.overwrites.note(output, old.status)
        if not (old and old.matches(content, template)):
            if changes:
                await validate(output, template, content, dry_run=False)
            staged = await asyncio.to_thread(file.stage, content, template, old, rendered.shows_time)
            try:
                self._replace(output, staged, changes=changes)
            finally:
                file.discard(staged)
            await asyncio.to_thread(file.sync_folder)
        if self.last is None or self.last.has_secrets != rendered.has_secrets:
            self._pending.note_secrets(template.destination, rendered.has_secrets)
        return changes

    def _replace(self, output: OutputFile, staged: Path, *, changes: bool) -> None:
        """Never awaits, so no signal is sent between recording and renaming. A crash there causes one extra signal."""
        added = self._record(output) if changes else []
        try:
            output.destination.replace_with(staged)
        except OSError:
            for target in added:
                self._pending.mark_delivered(target, [output.template.destination])
            raise
        self._has_existed = True
        if changes:
            self._replaced(output)

    def _record(self, output: OutputFile) -> list[str]:
        # As in Nomad, an allocation's first file causes no signal: the task waits for it, and a signal would kill it.
        notified = [target.key for target in output.targets if self._has_existed or not target.allocation]
        return self._pending.add(output.template.destination, notified) if output.template.change_mode != "noop" else []


def unwritable(output: OutputFile, error: OSError) -> TemplateError:
    fix = ""
    if isinstance(error, PermissionError):
        fix = "; the daemon's user needs the folder, and root is needed for uid and gid"
    if output.task_folder and error.errno in {errno.EACCES, errno.EPERM, errno.EROFS}:
        fix = "; Nomad's folder is root's, so run as root, as `setup --templates` and `install-units --jobs` set up"
    elif output.task_folder and isinstance(error, FileNotFoundError):
        fix = "; run on the client's host, and in a container mount Nomad's folder at the same path"
    return TemplateError(f"{output.template.destination} cannot be written: {error.strerror}{fix}")
