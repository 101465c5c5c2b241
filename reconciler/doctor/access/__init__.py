"""Checks of the agents' addresses, certificates, tokens and releases."""
