"""Chooses the driver of a declared task."""

from reconciler.jobs.drivers.command import CommandDriver
from reconciler.jobs.drivers.driver import Driver
from reconciler.jobs.drivers.systemd import SystemdDriver
from reconciler.model.jobs.declared_task import CommandConfig, DeclaredTask, SystemdConfig


def driver_for(task: DeclaredTask) -> Driver:
    """Only for a task of this host. A task that Nomad runs has a NomadDriver for each allocation instead."""
    if isinstance(task.config, SystemdConfig):
        return SystemdDriver(task.config, task.env, task.user)
    if isinstance(task.config, CommandConfig):
        return CommandDriver(task.config, task.env, task.user)
    raise TypeError(f"{task.key} is run by Nomad")
