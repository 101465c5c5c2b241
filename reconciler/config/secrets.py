"""Every secret that this process has held, so that text from elsewhere can be cleared of them."""

_SHORTEST = 8  # Replacing anything shorter would garble ordinary words.
_secrets: set[str] = set()


def keep_secret(secret: str) -> str:
    if len(secret) >= _SHORTEST:
        _secrets.add(secret)
    return secret


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, "[redacted]")
    return text
