"""Shortens the slow imports, and so must come before them. The commands that use it import inside functions."""

import gc
import os


def quick_start() -> None:
    """Leaves the garbage collector off."""
    # Modules, and a fleet's million objects, all live until the end. Searching them for garbage, and every installed
    # package for plugins, would take a quarter of the run: `shutdown` would miss its start-up target in `make bench`.
    gc.disable()
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    _import_aiohttp_without_certificates()


def _import_aiohttp_without_certificates() -> None:
    """It would spend a tenth of a hook's run on the system's CAs, for a TLS context that no request here uses."""
    own = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    import aiohttp  # noqa: F401

    if own is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = own
