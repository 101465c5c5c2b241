"""Registers the services of declared jobs, and issues their identity tokens."""
