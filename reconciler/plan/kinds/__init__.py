"""One file for each kind of thing that can be removed: its facts, its proofs, and why it stays."""
