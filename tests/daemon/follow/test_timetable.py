import asyncio
import time

from reconciler.daemon.follow.timetable import Timetable, Work
from reconciler.model.back_off import BackOff


def test_asking_for_later_does_not_postpone_work_that_is_due():
    timetable = Timetable()
    timetable.ask(Work.PASS)
    timetable.ask(Work.PASS, by=time.monotonic() + 60)
    assert [timetable.take_if_due(Work.PASS) for _ in range(2)] == [True, False]


def test_each_sleeper_gets_its_own_work_and_no_other():
    async def play():
        timetable = Timetable()
        audit, dead = (asyncio.create_task(timetable.take_when_due(work)) for work in (Work.AUDIT, Work.COMPARE_DEAD))
        await asyncio.sleep(0)
        timetable.ask(Work.COMPARE_DEAD)
        await asyncio.wait_for(dead, 5)
        assert not audit.done()
        timetable.ask(Work.AUDIT, by=time.monotonic() + 0.01)
        await asyncio.wait_for(audit, 5)

    asyncio.run(play())


def test_a_back_off_doubles_to_its_longest_wait_and_starts_again():
    retry = BackOff(0.5, 3)
    assert [retry.next() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    retry.reset()
    assert retry.next() == 0.5
