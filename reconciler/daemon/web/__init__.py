"""The daemon's HTTP endpoints and its status page."""
