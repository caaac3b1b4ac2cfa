"""Timestamps in the record format: ISO 8601 in UTC, with milliseconds."""

from datetime import UTC, datetime
from functools import lru_cache
from time import time_ns


def format_timestamp(moment: datetime) -> str:
    """Format `moment` as a record timestamp."""
    return moment.astimezone(UTC).isoformat("T", "milliseconds").replace("+00:00", "Z")


def get_timestamp() -> str:
    """Return the current time as a record timestamp."""
    seconds, milliseconds = divmod(time_ns() // 1_000_000, 1000)
    return f"{_format_epoch_seconds(seconds)}.{milliseconds:03}Z"


# Each trial takes several timestamps, and many trials finish within a second.
@lru_cache(maxsize=1)
def _format_epoch_seconds(seconds: int) -> str:
    return format_timestamp(datetime.fromtimestamp(seconds, UTC)).removesuffix(".000Z")


def parse_timestamp(text: object) -> datetime | None:
    """Parse `text` as an ISO 8601 timestamp, in UTC by default. Return `None` if invalid."""
    try:
        moment = datetime.fromisoformat(text) if isinstance(text, str) else None
    except ValueError:
        return None
    return moment.replace(tzinfo=UTC) if moment and not moment.tzinfo else moment
