"""Decides what is removed; proofs.py has the grounds. No clock, network or logging."""
