"""Nomad's event streams as they pass through a proxy, and their faults.

proxy.streams.drop(lambda event: event["Key"] == allocation_id)
eventually(lambda: proxy.streams.counts["dropped"], "the event to be lost")
proxy.streams.clear()
"""

import contextlib
import http.client
import json
import queue
import select
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass

_TICK = 0.02


@dataclass(eq=False)
class _Stream:
    stalled: bool
    # Set to end the stream, after these bytes.
    last_bytes: bytes | None = None


class EventStreams:
    def __init__(self):
        self.open = set()
        # Of streams: opened, refused, cut, stalled. Of events: passed, delayed, dropped. And the bytes passed.
        self.counts = Counter()
        self._lock = threading.Lock()
        self.clear()

    def clear(self):
        """Ends every fault, and lets delayed events through. A stream that is stalled stays so."""
        self.refusal, self._delay, self._stall_new, self._drops = None, 0, False, lambda event: False

    def cut(self, last_bytes=b""):
        """Closes the open streams. `last_bytes` can be half a line."""
        with self._lock:
            for stream in self.open:
                self.counts["cut"] += stream.last_bytes is None
                stream.last_bytes = last_bytes

    def refuse(self, status=500, body=""):
        """Answers new streams so. From 1.11.2, Nomad's own refusal is a silent 200, as `stall` gives."""
        self.refusal = status, body.encode()

    def delay(self, seconds):
        """Every line arrives this late, in order."""
        self._delay = seconds

    def stall(self, *, new=True):
        """The open streams, and new ones unless `new` is false, stay open and never deliver another byte."""
        with self._lock:
            self._stall_new = new
            for stream in self.open:
                self.counts["stalled"] += not stream.stalled
                stream.stalled = True

    def drop(self, chosen=lambda event: True):
        """Loses each event for which `chosen` is true. Heartbeats and the other events of its line still arrive."""
        self._drops = chosen

    def count(self, what, number=1):
        with self._lock:
            self.counts[what] += number

    def relay(self, answer, upstream, caller):
        """Copies the lines of `answer` to the socket `caller` until either side leaves. `upstream` is its socket."""
        lines = queue.SimpleQueue()
        reader = threading.Thread(target=_read, args=(answer, lines), daemon=True)
        reader.start()
        with self._lock:
            self.open.add(stream := _Stream(self._stall_new))
            self.counts.update(opened=1, stalled=int(stream.stalled))
        try:
            self._deliver(stream, lines, caller)
        finally:
            with self._lock:
                self.open.discard(stream)
            with contextlib.suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)
            reader.join()

    def _deliver(self, stream, lines, caller):
        left = select.poll()
        left.register(caller, select.POLLIN)
        line, late = None, False
        while stream.last_bytes is None:
            if left.poll(0):
                return
            if line is None or stream.stalled:
                with contextlib.suppress(queue.Empty):
                    (arrived, line), late = lines.get(timeout=_TICK), False
            elif time.monotonic() < arrived + self._delay:
                late = True
                time.sleep(_TICK)
            elif not line:
                return
            else:
                caller.sendall(self._without_dropped(line, late))
                line = None
        caller.sendall(stream.last_bytes)

    def _without_dropped(self, line, late):
        batch = json.loads(line) if line.endswith(b"}\n") else {}
        events = batch.get("Events") or []
        kept = [event for event in events if not self._drops(event)]
        if len(kept) < len(events):
            line = json.dumps(batch | {"Events": kept}).encode() + b"\n" if kept else b""
        with self._lock:
            self.counts.update(passed=len(kept), delayed=len(kept) * late, bytes=len(line))
            self.counts.update(dropped=len(events) - len(kept))
        return line


def _read(answer, lines):
    """Notes when each line arrived. An empty one is the end."""
    with answer, contextlib.suppress(OSError, http.client.HTTPException):
        for line in answer:
            lines.put((time.monotonic(), line))
    lines.put((time.monotonic(), b""))
