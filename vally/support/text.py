"""Text decoding, truncation and formatting."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

from vally.errors import UserError

_ASCII_WHITESPACE = re.compile(r"\s+", re.ASCII)
# `str.isprintable` accepts these: Hangul fillers, the blank Braille pattern, the grapheme joiner, and
# variation selectors other than the emoji one, U+FE0F.
_PRINTABLE_INVISIBLE = r"[\u034f\u115f\u1160\u2800\u3164\uffa0\ufe00-\ufe0e\U000e0100-\U000e01ef]"


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode `data` as UTF-8, UTF-16 or UTF-32, and remove the byte order mark.

    PowerShell writes UTF-16 and UTF-32.
    """
    return data.decode(json.detect_encoding(data), errors)


def read_text(path: Path) -> str:
    """Read the text file at `path`. Raise `UserError` if it cannot be read or decoded."""
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not text. Save the file as UTF-8.") from None


def truncate_text(text: str, limit: int) -> str:
    """Truncate the end of `text` so that it has at most `limit` characters."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def get_text_tail(text: str, limit: int = 1000) -> str:
    """Return at most the last `limit` characters of `text`, without trailing whitespace."""
    text = text.rstrip()
    return text if len(text) <= limit else "…" + text[1 - limit :]


def to_single_line(text: str, limit: int) -> str:
    """Return `text` on one line of at most `limit` characters, with invisible characters escaped."""
    text = text[: limit * 8]
    # The only printable whitespace is the space, and these tests cost a tenth of a substitution.
    if "  " in text or not text.isprintable():
        text = _ASCII_WHITESPACE.sub(" ", text)
    return truncate_text(escape_invisible_characters(text.strip(" ")), limit)


def escape_invisible_characters(text: str) -> str:
    """Escape the invisible characters in `text`.

    These are line breaks, control, zero-width and bidi characters, and spaces other than U+0020.
    """
    # A newline is often the only one, and replacing it avoids the loop over the characters.
    if not text.isprintable() and not (text := text.replace("\n", r"\n")).isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return text if text.isascii() else re.sub(_PRINTABLE_INVISIBLE, lambda match: ascii(match[0])[1:-1], text)


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Format `count` with the singular or plural of `noun`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_estimated_cost(cost: float) -> str:
    """Format an estimated `cost` in US dollars."""
    return "under $0.0001" if 0 < cost < 0.0001 else f"about ${cost:,.4f}"


def format_name_list(names: Collection[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, followed by the number omitted."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(str, islice(names, max_count))) + suffix


def disambiguate_names(names: Iterable[str]) -> list[str]:
    """Return `names` in order, with a numeric suffix on each duplicate: `a`, `a #2`."""
    used_names: dict[str, None] = {}
    for name in names:
        candidate, occurrence = name, 1
        while candidate in used_names:
            occurrence += 1
            candidate = f"{name} #{occurrence}"
        used_names[candidate] = None
    return list(used_names)


def safe_name(name: str) -> str:
    """Convert `name` to a single path component.

    Args:
        name: Any text, such as the name of a stimulus.

    Returns:
        `name` with `-` in place of whitespace and reserved characters. It is never empty, `.` or `..`.
    """
    sanitized = re.sub(r'[\s/\\:*?"<>|\x00]+', "-", name)
    return sanitized if sanitized.strip(".") else "-" * max(len(sanitized), 1)


def suggest_name(word: str, known: Iterable[str]) -> str:
    """Return a hint with the name in `known` closest to `word`, or else all names in `known`."""
    from difflib import get_close_matches

    names = list(known)
    if close_matches := get_close_matches(word, names, n=1):
        return f"Did you mean {close_matches[0]!r}?"
    return f"Use one of: {', '.join(names)}." if names else "None is defined."
