"""The HTTP transport, and Consul's and Nomad's APIs on it."""
