"""Reports each overwrite of a file in a task's folder, and stops two writers from taking turns for ever."""

import logging
import os
import time

from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.model.jobs.nomad_blocks import ADD_ONCE

log = logging.getLogger(__name__)

_MOST, _MINUTES = 3, 5  # Each turn signals or restarts the task.


class Overwrites:
    def __init__(self) -> None:
        self._put_back_at: list[float] = []
        self._noted: tuple[int, int] | None = None

    def note(self, output: OutputFile, found: os.stat_result) -> None:
        """Call this before putting the file back. Raises TemplateError if it must be left alone for now."""
        assert output.task_folder
        if self._noted == (found.st_ino, found.st_ctime_ns):  # Putting it back has failed, and is tried again.
            return
        now, nomads = time.monotonic(), output.task_folder.block
        self._put_back_at = [at for at in self._put_back_at if now - at < _MINUTES * 60]
        if len(self._put_back_at) >= _MOST:
            fix = f"if Nomad's own block does that, {ADD_ONCE}" if nomads else "stop whatever else writes it"
            what = (
                f"its file was overwritten more than {_MOST} times in {_MINUTES} minutes, so it is left alone for now"
            )
            raise TemplateError(f"{what}; {fix}")
        self._put_back_at.append(now)
        self._noted = found.st_ino, found.st_ctime_ns
        usual = "Nomad writes its own version when its client restarts, or the task does with render_templates"
        cause = usual if nomads else "the task or someone else wrote it"
        fields = {"task": output.task, "destination": output.template.destination, "cause": cause}
        log.warning("rendered file was overwritten; putting it back", extra=fields)
