"""Boot and shutdown hooks, drains and eligibility."""
