"""Reads what the steps of `plan.traffic` need. It runs after a pass or beside it, so no removal waits for it."""
