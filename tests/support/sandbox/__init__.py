"""Extends the demo's sandbox with more layouts, hosts with containers, and faults. Start at `cluster.Layout`."""
