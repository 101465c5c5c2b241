"""The declared jobs that a pass is handed. Only imported when there is a jobs folder."""

from reconciler.clients.agents import Agents
from reconciler.config.settings import Settings
from reconciler.declared.jobs import Jobs
from reconciler.state.database import Database


def declared_jobs(settings: Settings, agents: Agents, database: Database) -> Jobs:
    return Jobs(settings, agents.consul, database)
