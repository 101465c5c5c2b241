from reconciler.sandbox import binaries


def prometheus():
    """From conda-forge: Debian's build, which brings promtool, lacks Consul's service discovery."""
    return binaries.fetch("prometheus", "2.34.0")
