"""Tokens and certificates that are about to run out."""

from datetime import UTC, datetime, timedelta

from reconciler.model.duration import format_duration

_SOON = timedelta(days=7)


def expires_soon(at: datetime | None) -> str:
    """Returns "expires in ..." or "has expired", or "" if the expiry is not near."""
    if at is None or at.year == 1:  # Go's zero time.
        return ""
    left = at.astimezone(UTC) - datetime.now(UTC)
    if left > _SOON:
        return ""
    seconds = int(left.total_seconds())
    return f"expires in {format_duration(seconds - seconds % 60 or seconds)}" if seconds > 0 else "has expired"
