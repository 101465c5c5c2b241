"""Reads, caches and watches what templates ask for: keys, services, variables and files."""
