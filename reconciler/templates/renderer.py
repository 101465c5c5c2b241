"""Hands templates to worker processes, and turns a worker's death into the limit that was passed."""

import asyncio
import pickle
import signal
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import reconciler
from reconciler.templates.limits import CPU_SECONDS, MEMORY_BYTES, WALL_SECONDS, mebibytes
from reconciler.templates.lookups import Scope
from reconciler.templates.query import Query
from reconciler.templates.source import Source, TemplateFault

LENGTH = struct.Struct("!I")
OUT_OF_MEMORY = 70
_MOST_WORKERS = 4
_PATIENCE = 1.0  # Seconds that templates queue behind a slow one before another worker is started.


class Runaway(TemplateFault):
    """Too costly to be tried again soon."""


@dataclass(frozen=True)
class Run:
    used: tuple[Query, ...]
    output: bytes = b""
    problem: str = ""


class Renderer:
    """One worker serves every template, unless one of them is slow."""

    def __init__(self) -> None:
        self._idle: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._room = asyncio.Semaphore(_MOST_WORKERS)

    async def run(self, source: Source, scope: Scope) -> Run:
        async with self._room, asyncio.TaskGroup() as tasks, self._turn:
            running = tasks.create_task(self._run(source, scope), name="template-run")
            await asyncio.wait([running], timeout=_PATIENCE)
        result = running.result()
        if isinstance(result, TemplateFault):
            raise result
        return result

    async def close(self) -> None:
        worker, self._idle = self._idle, None
        if worker:
            await _end(worker)

    async def _run(self, source: Source, scope: Scope) -> Run | TemplateFault:
        worker, self._idle = self._idle, None
        try:
            if worker is None or worker.returncode is not None:
                worker = await _start()
            async with asyncio.timeout(WALL_SECONDS):
                run = await _exchange(worker, pickle.dumps((source, scope)))
            if self._idle is None:
                worker, self._idle = None, worker
            return run
        except TimeoutError:
            return Runaway(f"{source.file}: it was stopped after {WALL_SECONDS} s")
        except (OSError, EOFError) as error:
            if worker is None:
                return source.fault(f"no process could be started to render it: {error}")
            return _death(source, await worker.wait())
        finally:
            if worker:
                await _end(worker)


async def _start() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "reconciler.templates.worker"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,  # A traceback could quote a value.
        env={"PYTHONPATH": ":".join([str(Path(reconciler.__file__).parent.parent), *filter(None, sys.path)])},
        start_new_session=True,
    )


async def _exchange(worker: asyncio.subprocess.Process, request: bytes) -> Run:
    assert worker.stdin and worker.stdout
    worker.stdin.writelines([LENGTH.pack(len(request)), request])
    await worker.stdin.drain()
    length = LENGTH.unpack(await worker.stdout.readexactly(LENGTH.size))
    run: Run = pickle.loads(await worker.stdout.readexactly(*length))
    return run


async def _end(worker: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        worker.kill()
    await worker.communicate()


def _death(source: Source, code: int) -> TemplateFault:
    if code == -signal.SIGPROF:
        return Runaway(f"{source.file}: it was stopped after {CPU_SECONDS} s of processor time; look for a long loop")
    if code == OUT_OF_MEMORY:
        return Runaway(f"{source.file}: it needs more than {mebibytes(MEMORY_BYTES)} of memory")
    return source.fault(f"the process that rendered it ended with status {code}")
