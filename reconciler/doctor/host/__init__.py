"""Checks of this host: its units, its state file, and what the reconciler can see of it."""
