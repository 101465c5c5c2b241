"""Jobs from files: what they declare, and their services, checks and templates on this host."""
