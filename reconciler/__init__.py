"""Keeps Consul true to what really runs. No Python name in this package is public API."""

__version__ = "0.2.0"
