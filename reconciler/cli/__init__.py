"""One file per command: wiring only, with lazy imports so that the hooks start quickly."""
