"""Reads this host's boot ID, ports and processes."""
