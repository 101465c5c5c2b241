"""Job files for hosts outside Nomad, and their service identity tokens."""
