"""Parses a job file, in HCL or JSON, into its tasks and Consul entries."""
