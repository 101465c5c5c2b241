"""A seeded chaos run on real agents: `python -m tests.chaos --help`."""
