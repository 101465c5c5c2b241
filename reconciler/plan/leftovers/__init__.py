"""The proofs for what is not a service in Consul: checks, tokens, dead nodes and Nomad's own records."""
