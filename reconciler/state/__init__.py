"""The SQLite file that outlives a pass."""
