"""Decides when the next pass runs, and what it must read."""
