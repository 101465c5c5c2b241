"""Pure types and decisions: no clock, network or logging."""
