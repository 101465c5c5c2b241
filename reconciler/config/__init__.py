"""Settings, credentials and logging."""
