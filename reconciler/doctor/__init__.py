"""What `doctor`, `explain` and `remove` find out about the agents and the entries. Nothing here changes anything."""
