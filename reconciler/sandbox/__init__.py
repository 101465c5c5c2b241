"""Real Consul and Nomad agents on loopback, for `demo`. The tests extend them in tests/support/sandbox."""
