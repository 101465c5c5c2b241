"""What this machine says of itself: boot ID, ports, processes."""
