"""Reaches a declared task: asks whether it runs, runs a command in it, signals it or restarts it."""
