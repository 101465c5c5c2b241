"""The verdict rows, one file for each kind of owner. docs/removals.md has them as a table."""
