"""The process that runs templates, so that one over its limits can be killed. It holds no token or connection."""

import os
import pickle
import resource
import signal
import sys

from reconciler.jobs.templates.language.data_functions import TemplateInputs
from reconciler.jobs.templates.language.interpreter import Interpreter
from reconciler.jobs.templates.language.limits import CPU_SECONDS, MEMORY_BYTES, WALL_SECONDS
from reconciler.jobs.templates.language.source import TemplateError, TemplateSource
from reconciler.jobs.templates.render.worker_pool import LENGTH, OUT_OF_MEMORY, WorkerReply


def main() -> None:
    for limit, most in ((resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    interpreter = Interpreter()
    while header := sys.stdin.buffer.read(LENGTH.size):
        # The kernel kills the process when this timer expires, whatever it is doing and even if the daemon is gone.
        signal.setitimer(signal.ITIMER_PROF, WALL_SECONDS)
        try:
            source, inputs = pickle.loads(sys.stdin.buffer.read(*LENGTH.unpack(header)))
            answer = pickle.dumps(_run(interpreter, source, inputs))
        except MemoryError:
            os._exit(OUT_OF_MEMORY)
        sys.stdout.buffer.writelines([LENGTH.pack(len(answer)), answer])
        sys.stdout.buffer.flush()


def _run(interpreter: Interpreter, source: TemplateSource, inputs: TemplateInputs) -> WorkerReply:
    try:
        interpreter.compile(source)  # Its time depends on the size alone, which `validate` checks too.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        output = interpreter.render(source, inputs)
    except MemoryError:
        raise
    except Exception as error:  # Its text could hold a value.
        safe = error if isinstance(error, TemplateError) else source.error(f"it failed with {type(error).__name__}")
        return WorkerReply(tuple(inputs.used), problem=str(safe))
    return WorkerReply(tuple(inputs.used), output)


if __name__ == "__main__":
    main()
