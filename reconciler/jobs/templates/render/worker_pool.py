"""Runs templates in worker processes. When a worker dies, it reports which limit the template exceeded."""

import asyncio
import pickle
import signal
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import reconciler
from reconciler.clients.templates.query import Query
from reconciler.jobs.templates.language.data_functions import TemplateInputs
from reconciler.jobs.templates.language.limits import CPU_SECONDS, MEMORY_BYTES, WALL_SECONDS, mebibytes
from reconciler.jobs.templates.language.source import TemplateError, TemplateSource

LENGTH = struct.Struct("!I")
OUT_OF_MEMORY = 70
_MAX_WORKERS = 4
_QUEUE_SECONDS = 1.0  # Seconds that templates queue behind a slow one before another worker is started.


class LimitExceeded(TemplateError):
    """The template exceeded its limit on time or memory, so it is not retried soon."""


@dataclass(frozen=True)
class WorkerReply:
    used: tuple[Query, ...]
    output: bytes = b""
    problem: str = ""


class WorkerPool:
    """One worker serves every template, unless one of them is slow."""

    def __init__(self) -> None:
        self._idle: asyncio.subprocess.Process | None = None
        self._queue = asyncio.Lock()
        self._slots = asyncio.Semaphore(_MAX_WORKERS)

    async def run(self, source: TemplateSource, inputs: TemplateInputs) -> WorkerReply:
        async with self._slots, asyncio.TaskGroup() as tasks, self._queue:
            running = tasks.create_task(self._run(source, inputs), name="template-run")
            await asyncio.wait([running], timeout=_QUEUE_SECONDS)
        result = running.result()
        if isinstance(result, TemplateError):
            raise result
        return result

    async def close(self) -> None:
        worker, self._idle = self._idle, None
        if worker:
            await _end(worker)

    async def _run(self, source: TemplateSource, inputs: TemplateInputs) -> WorkerReply | TemplateError:
        worker, self._idle = self._idle, None
        try:
            if worker is None or worker.returncode is not None:
                worker = await _start()
            async with asyncio.timeout(WALL_SECONDS):
                run = await _exchange(worker, pickle.dumps((source, inputs)))
            if self._idle is None:
                worker, self._idle = None, worker
            return run
        except TimeoutError:
            return LimitExceeded(f"{source.file}: it was stopped after {WALL_SECONDS} s")
        except (OSError, EOFError) as error:
            if worker is None:
                return source.error(f"no process could be started to render it: {error}")
            return _exit_error(source, await worker.wait())
        finally:
            if worker:
                await _end(worker)


async def _start() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "reconciler.jobs.templates.render.worker"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,  # A traceback could quote a value.
        env={"PYTHONPATH": ":".join([str(Path(reconciler.__file__).parent.parent), *filter(None, sys.path)])},
        start_new_session=True,
    )


async def _exchange(worker: asyncio.subprocess.Process, request: bytes) -> WorkerReply:
    assert worker.stdin and worker.stdout
    worker.stdin.writelines([LENGTH.pack(len(request)), request])
    await worker.stdin.drain()
    length = LENGTH.unpack(await worker.stdout.readexactly(LENGTH.size))
    run: WorkerReply = pickle.loads(await worker.stdout.readexactly(*length))
    return run


async def _end(worker: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        worker.kill()
    await worker.communicate()


def _exit_error(source: TemplateSource, code: int) -> TemplateError:
    if code == -signal.SIGPROF:
        cause = f"it was stopped after {CPU_SECONDS} s of processor time; look for a long loop"
        return LimitExceeded(f"{source.file}: {cause}")
    if code == OUT_OF_MEMORY:
        return LimitExceeded(f"{source.file}: it needs more than {mebibytes(MEMORY_BYTES)} of memory")
    return source.error(f"the process that rendered it ended with status {code}")
