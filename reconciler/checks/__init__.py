"""Script checks and check_restart of declared jobs."""
