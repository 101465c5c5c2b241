"""The clocks of script checks."""

import asyncio
from pathlib import Path

from reconciler.clients.consul_agent import AgentCheck
from reconciler.jobs.checks.scripts import ScriptChecks
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.parse.translate import translate
from tests.jobs.declared.declared_host import job, script, service

TASK = 'task "t" {\ndriver = "command"\nconfig {\nrunning = ["true"]\nexec = ["env"]\n}\n%s\n}'


def test_a_check_that_is_dropped_between_its_run_and_its_report_is_not_reported_and_ends_nothing_else():
    text = job("a", TASK % service("web", script("probe", "true")))
    [check] = translate(text, Path("/jobs/a.hcl"), host_node()).entries[0].checks

    async def story():
        def ran(_):
            asyncio.get_running_loop().call_soon(scripts.sync, [], {})

        async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
            scripts = ScriptChecks(tasks, None, lambda _: None, ran)
            scripts.sync([check], {check.id: AgentCheck(node="host", check_id=check.id, status="critical")})
        assert not scripts.results and not scripts.unreported

    asyncio.run(story())
