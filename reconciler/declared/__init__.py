"""Reads the job files of a host outside Nomad, registers their services and issues their identity tokens."""
