"""What templates read from Consul and Nomad."""
