"""Evaluates consul-template's language. Nothing here reads from an agent or a file."""

import gotpl

from reconciler.model.errors import ReconcilerError

# Several modules here import or patch gotpl's internals, so this runs before any of them.
# For a new release, check each of gotpl_patches.py against its code, and run tests/jobs/templates/language.
_GOTPL = "0.1.0"

if gotpl.__version__ != _GOTPL:
    raise ReconcilerError(
        f"templates need gotpl {_GOTPL}, and {gotpl.__version__} is installed; "
        f"reinstall consul-reconciler, or run `pip install gotpl=={_GOTPL}` in its environment"
    )
