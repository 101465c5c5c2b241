"""Errors that reach the operator as one line, with the cause and the fix, and never as a traceback."""


class ReconcilerError(Exception):
    """The reconciler could not read or do what was asked."""

    exit_code = 1


class ConfigError(ReconcilerError):
    """A bad flag, configuration or job file."""

    exit_code = 2
