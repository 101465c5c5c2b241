"""Puts the reconciler on a host: `setup`, the systemd units, and their copies of credentials."""
