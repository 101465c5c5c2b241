"""Reads, caches and watches what templates ask for: keys, services, variables, secrets and files."""
