"""Reads what a pass needs from Consul, Nomad and the host."""
