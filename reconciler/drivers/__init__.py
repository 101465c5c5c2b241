"""How a declared task is seen, entered, signalled and restarted."""
