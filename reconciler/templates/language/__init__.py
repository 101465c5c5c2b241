"""Evaluates consul-template's language. Nothing here reads from an agent or a file."""
