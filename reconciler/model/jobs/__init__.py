"""Nomad's jobs and declared jobs, and the services that they should register."""
