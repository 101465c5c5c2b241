"""Runs the boot and shutdown hooks and drains, and tracks the node's eligibility."""
