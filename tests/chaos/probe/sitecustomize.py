"""Loaded into each daemon of a chaos run: on SIGRTMIN it writes down how many asyncio tasks it has."""

import asyncio
import os
import signal
from pathlib import Path


def count_tasks(*_):
    Path(os.environ["CHAOS_TASKS_FILE"]).write_text(str(len(asyncio.all_tasks())))


signal.signal(signal.SIGRTMIN, count_tasks)
