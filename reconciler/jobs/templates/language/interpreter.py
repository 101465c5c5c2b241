"""Runs consul-template's language on gotpl. Every template goes through here, and runs under a sandbox policy."""

import re
from collections.abc import Callable
from functools import lru_cache

import gotpl
from gotpl.runtime.callables import TemplateCallArityError, TemplateCallTypeError

from reconciler.jobs.templates.language import collection_functions, gotpl_patches, scalar_functions
from reconciler.jobs.templates.language.data_functions import DataFunctions, TemplateInputs
from reconciler.jobs.templates.language.go_values import missing_is_error, to_bytes
from reconciler.jobs.templates.language.gotpl_patches import BUILT_INS, offset_before, parenthesised
from reconciler.jobs.templates.language.helpers import sprig
from reconciler.jobs.templates.language.helpers.sockaddr import sockaddr
from reconciler.jobs.templates.language.helpers.toml_text import to_toml
from reconciler.jobs.templates.language.helpers.yaml_text import parse_yaml, to_yaml
from reconciler.jobs.templates.language.limits import MEMORY_BYTES, OUTPUT_BYTES, SOURCE_BYTES, mebibytes
from reconciler.jobs.templates.language.query import FunctionError
from reconciler.jobs.templates.language.source import TemplateSource

_UNSUPPORTED = {
    "it writes to Vault; leave this template to Nomad": ("pkiCert",),
    "a template cannot run programs or write other files": ("plugin", "writeToFile", "call"),
    "leave this template to Nomad": (
        *("partitions", "peerings", "exportedServices", "importedServices"),
        *("spew_dump", "spew_printf", "spew_sdump", "spew_sprintf"),
    ),
}
_BUDGET = gotpl.ExecutionBudget(max_output_chars=OUTPUT_BYTES, max_template_depth=1000)
_BYTES_PER_ACTION = 1024
_TOO_LARGE = f"the output is over {mebibytes(OUTPUT_BYTES)}"


class Interpreter:
    """Runs one template at a time."""

    def __init__(self) -> None:
        gotpl_patches.apply()
        self._data = DataFunctions()
        self._running: gotpl.Template | None = None
        self._functions: dict[str, Callable[..., object]] = {
            **sprig.functions(),
            **BUILT_INS,
            **scalar_functions.FUNCTIONS,
            **collection_functions.FUNCTIONS,
            **self._data.functions(),
            "sockaddr": sockaddr,
            "parseYAML": parse_yaml,
            "toYAML": to_yaml,
            "toTOML": to_toml,
            "scratch": lambda: collection_functions.Scratch(self._data.inputs.scratch).record(),
            "executeTemplate": self._execute_template,
        }
        # Templates can reach no attribute, property or method of a Python object, only the fields of a GoStruct.
        self._policy = gotpl.SandboxPolicy(
            allow_functions=self._functions,
            max_template_chars=2 * SOURCE_BYTES,
            default_budget=_BUDGET,
        )
        self.compile = lru_cache(maxsize=512)(self._compile)
        self._compiled = 0  # Roughly, the bytes that the cache holds.

    def render(self, source: TemplateSource, inputs: TemplateInputs) -> bytes:
        """Raises TemplateError. On success and on failure, `inputs.used` then holds the template's queries."""
        template, insertions = self.compile(source)
        self._data.inputs, self._running = inputs, template
        inputs.source = source.text
        missing_is_error.set(source.error_on_missing_key)
        try:
            output = to_bytes(template.render(None))
        except gotpl.TemplateExecutionError as error:
            message = inputs.without_secrets(_explained(error))
            raise source.error(message, offset_before(insertions, error.position or 0)) from None
        if len(output) > OUTPUT_BYTES:
            raise source.error(_TOO_LARGE)
        return output

    def _compile(self, source: TemplateSource) -> tuple[gotpl.Template, list[int]]:
        """Also returns where `parenthesised` added brackets."""
        source.check_text()
        size = 4 * len(source.text) + _BYTES_PER_ACTION * source.text.count(source.delimiters[0])
        self._compiled += size
        if self._compiled > MEMORY_BYTES // 8:  # Earlier versions of a large template would use up the memory.
            self.compile.cache_clear()
            self._compiled, self._running = size, None
        insertions: list[int] = []
        try:
            text, insertions = parenthesised(source)
            template = gotpl.Template(
                text,
                delimiters=source.delimiters,
                functions=self._functions,
                missing_key="error" if source.error_on_missing_key else "zero",
                sandbox=self._policy,
            )
        except gotpl.TemplateSyntaxError as error:
            message = str(error).split(": ", 1)[1]
            message = message.replace("unexpected EOF", "unexpected end of file; is an end missing?")
            raise source.error(_unsupported(message), offset_before(insertions, error.position)) from None
        except RecursionError:
            raise source.error("it is nested too deeply") from None
        except ValueError:  # Python's own limit, which gotpl lets through.
            raise source.error("a number in it has too many digits") from None
        return template, insertions

    def _execute_template(self, name: str, data: object = None) -> str:
        assert self._running is not None
        return self._running.render_template(name, data)


def _unsupported(message: str) -> str:
    if match := re.fullmatch(r"function '(\w+)' (?:is )?not defined", message):
        reason = next((reason for reason, names in _UNSUPPORTED.items() if match[1] in names), "check its spelling")
        return f"the function {match[1]} is not supported: {reason}"
    return message


def _explained(error: gotpl.TemplateExecutionError) -> str:
    """An exception's text may quote a secret value, so this keeps only text that is known to hold no value."""
    cause = error.__cause__
    if isinstance(cause, MemoryError):
        raise cause
    if isinstance(error, gotpl.BudgetExceededError):
        return _TOO_LARGE if "output" in error.message else "templates call each other too deeply"
    if isinstance(error, gotpl.SandboxViolationError):
        return re.sub(r"\w+ '(\w+)' is not allowed", r"there is no field \1 here", error.message)
    if cause is None or isinstance(cause, TemplateCallArityError):
        return _unsupported(error.message.replace(" or attribute", ""))
    failed = re.match(r"\w+ '(\w+)' failed", error.message)
    name = failed[1] if failed else "a function"
    builtin = name in {"lt", "le", "gt", "ge", "slice"}
    if builtin or isinstance(cause, FunctionError | TemplateCallTypeError):
        return f"{name}: {cause}"
    return f"{name} failed on its arguments"
