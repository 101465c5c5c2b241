"""`setup`: from the operator's shell to a host with its tokens, TLS files, configuration and units."""
