"""Diagnosis of connections, tokens and set-up. It changes nothing."""
