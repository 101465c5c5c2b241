"""A Debian host that really boots, with systemd as PID 1."""
