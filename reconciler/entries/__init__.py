"""`explain` and `remove`, which deal with one entry."""
