"""Templates of declared jobs, in consul-template's language."""
