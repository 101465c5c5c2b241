"""The HTTP transport: connections, failover and rate limits."""
