"""Every secret that this process has held, so that it can be redacted from any output."""

_MIN_LENGTH = 8  # Replacing anything shorter would garble ordinary words.
_secrets: set[str] = set()


def register_secret(secret: str) -> str:
    if len(secret) >= _MIN_LENGTH:
        _secrets.add(secret)
    return secret


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, "[redacted]")
    return text
