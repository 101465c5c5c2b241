"""Removes what the plan says, and verifies it."""
