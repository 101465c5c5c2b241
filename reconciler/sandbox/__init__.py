"""Real Consul and Nomad agents on loopback, for the demo, the tests and the benchmarks."""
