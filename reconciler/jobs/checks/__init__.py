"""Runs the script checks of declared jobs, and restarts tasks for `check_restart`."""
