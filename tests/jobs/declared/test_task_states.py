"""Following whether a task runs."""

import asyncio

from reconciler.jobs.services.task_states import TaskStates
from reconciler.model.jobs.declared_task import CommandConfig, DeclaredTask
from reconciler.model.read import Found


def test_a_task_that_only_a_pass_saw_running_wakes_the_next_pass_when_it_stops(tmp_path):
    # Stopped each time that it is asked, but for the second.
    running = ("sh", "-c", 'echo >> "$0"; test "$(wc -l < "$0")" = 2', str(tmp_path / "asked"))
    task = DeclaredTask("j", "g", "t", CommandConfig(running))

    async def story():
        states, woken = TaskStates(), asyncio.Event()
        following = asyncio.create_task(states.follow(task, woken.set))
        async with asyncio.timeout(20):
            await woken.wait()
            woken.clear()
            assert await states.read([task], {task.key}) == {task.key: Found(True)}
            await woken.wait()
        assert states.last(task) == Found(False)
        following.cancel()

    asyncio.run(story())
