"""The one pass: observe, plan, apply, verify."""
