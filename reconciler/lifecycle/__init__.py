"""Runs the boot and shutdown hooks and drains, tracks the node's eligibility, and installs the systemd units."""
