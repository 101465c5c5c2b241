"""The types that all other packages share. No clock, network or logging."""
