"""What `doctor` checks. Nothing here changes anything."""
