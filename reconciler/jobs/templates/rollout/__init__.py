"""Brings a new text, and any restart, to a Nomad group's allocations as its `update` block says.

It needs no coordinator. A daemon takes one of `max_parallel` slots, delivers, and gives the slot back once the
allocation is healthy. If it does not become so, the daemon marks the text as failed and goes back to the last good one.
"""
