"""Real Consul and Nomad agents on loopback, and the faults that happen to them: for `demo` and for the tests."""
