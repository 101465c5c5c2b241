"""What the tests share: runners for the real command, an observer, a proxy."""
