"""The process that runs templates, so that one which runs away can be killed. It holds no token and no connection."""

import os
import pickle
import resource
import signal
import sys

from reconciler.templates.language import Language
from reconciler.templates.limits import CPU_SECONDS, MEMORY_BYTES
from reconciler.templates.lookups import Scope
from reconciler.templates.renderer import LENGTH, OUT_OF_MEMORY, Run
from reconciler.templates.source import Source, TemplateFault


def main() -> None:
    for limit, most in ((resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    language = Language()
    while header := sys.stdin.buffer.read(LENGTH.size):
        # The kernel ends the process when this runs out, whatever it is doing and even if the daemon is gone.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            source, scope = pickle.loads(sys.stdin.buffer.read(*LENGTH.unpack(header)))
            answer = pickle.dumps(_run(language, source, scope))
        except MemoryError:
            os._exit(OUT_OF_MEMORY)
        sys.stdout.buffer.writelines([LENGTH.pack(len(answer)), answer])
        sys.stdout.buffer.flush()


def _run(language: Language, source: Source, scope: Scope) -> Run:
    try:
        output = language.render(source, scope)
    except MemoryError:
        raise
    except Exception as error:  # Its text could hold a value.
        fault = error if isinstance(error, TemplateFault) else source.fault(f"it failed with {type(error).__name__}")
        return Run(tuple(scope.used), problem=str(fault))
    return Run(tuple(scope.used), output)


if __name__ == "__main__":
    main()
