"""Renders the templates of declared jobs, and signals or restarts a task when its files change."""
