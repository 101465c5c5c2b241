"""Decides what is removed; kinds/ has the grounds. No clock, network or logging."""
