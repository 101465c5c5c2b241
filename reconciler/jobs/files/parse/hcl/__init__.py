"""Parses and evaluates HCL as Nomad does. What it cannot evaluate as Nomad would is an error."""
