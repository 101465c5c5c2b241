"""How the operator reaches the agents: as the file says, else as the shell says, and always with the shell's tokens."""

import os
from pathlib import Path

from reconciler.config.loading import PREFIX, load_settings
from reconciler.config.settings import AgentSettings

# The settings of one group belong together, so all come from the file or all from the shell.
_GROUPS = (
    ("address", "addresses", "ssl", "tls_server_name", "tls_skip_verify"),
    ("ca_file", "ca_path"),
    ("cert_file", "key_file"),
    ("region",),
)
_NO_TOKEN = {"token": None, "token_file": None}


class OperatorSettings:
    def __init__(self, scope: str | None = None) -> None:
        # The units have none of the shell's variables, so the file alone says how they run.
        self.file = load_settings(None, {"scope": scope}, {})
        variables = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
        self.shell = load_settings(Path(os.devnull), {}, variables)
        self.sources = [source for source in ("consul", "nomad") if not getattr(self.file, f"no_{source}")]
        self.region = ""

    def has(self, source: str, *keys: str) -> bool:
        return not getattr(self.file, source).model_fields_set.isdisjoint(keys)

    def agent(self, source: str) -> AgentSettings:
        """How to reach the agent, with the shell's token."""
        configured: AgentSettings = getattr(self.file, source)
        shell: AgentSettings = getattr(self.shell, source)
        keys = [key for group in _GROUPS if not self.has(source, *group[:2]) for key in group]
        only_in_shell = shell.model_fields_set - configured.model_fields_set
        update = {key: getattr(shell, key) for key in (*keys, "http_auth") if key in only_in_shell}
        if source == "nomad" and self.region:
            update["region"] = self.region
        return configured.model_copy(update=update | {key: getattr(shell, key) for key in _NO_TOKEN})
