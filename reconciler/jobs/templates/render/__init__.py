"""Turns one template into one file: runs it in a worker process, validates the text and writes it."""
