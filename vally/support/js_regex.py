"""JavaScript regular expressions, without the `u` flag, evaluated with a timeout."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

from msgspec import Struct

from vally.errors import GraderError
from vally.support.text import truncate_text

SEARCH_TIMEOUT_SECONDS = 2.0
MAX_PATTERN_LENGTH = 20_000
_LEADING_FLAGS = re.compile(r"\(\?([ims]+)\)")
_METACHARACTER = re.compile(r"[\\^$.*+?()[\]{}|]")
_ASTRAL_CHARACTER = re.compile("([\U00010000-\U0010ffff])")


class PatternError(ValueError):
    """A regular expression or glob pattern that does not compile."""


class RegexMatch(Struct, frozen=True, gc=False):
    """A match of a regular expression, with `start` in code points."""

    text: str
    start: int
    #: The capture groups, starting at group 1. A group that did not participate is `None`.
    groups: tuple[str | None, ...] = ()


class RegexPattern(Protocol):
    """A compiled JavaScript regular expression."""

    source: str

    def search(self, text: str) -> RegexMatch | None:
        """Return the first match in `text`. Raise `GraderError` if the search times out."""

    def has_match(self, text: str) -> bool:
        """Return whether `search` finds a match in `text`."""

    def find_match_offset(self, text: str) -> int:
        """Return the `start` of the match that `search` finds in `text`, or -1."""

    def search_last(self, text: str) -> RegexMatch | None:
        """Return the last match in `text`, preferring a non-empty match. It times out as `search` does."""


@lru_cache(maxsize=4096)
def compile_pattern(source: str, flags: str = "") -> RegexPattern:
    """Compile and cache `source`. Raise `PatternError` if it is invalid.

    `flags`, and one optional inline group at the start of `source`, may contain any of `ims`.
    """
    if not flags and not _METACHARACTER.search(source):
        return _LiteralPattern(source)
    return _CompiledPattern(source, flags)


def escape_regex(text: str) -> str:
    """Return a pattern that matches `text` literally."""
    return _METACHARACTER.sub(r"\\\g<0>", text)


class _LiteralPattern:
    """A pattern without metacharacters, which avoids importing a regex engine."""

    def __init__(self, source: str) -> None:
        self.source = source

    def search(self, text: str) -> RegexMatch | None:
        start = text.find(self.source)
        return None if start < 0 else RegexMatch(self.source, start)

    def has_match(self, text: str) -> bool:
        return self.source in text

    def find_match_offset(self, text: str) -> int:
        return text.find(self.source)

    def search_last(self, text: str) -> RegexMatch | None:
        start = text.rfind(self.source)
        return None if start < 0 else RegexMatch(self.source, start)


class _CompiledPattern:
    """A pattern that `regress` validates and `regex` executes.

    `regress` implements JavaScript's syntax, but has no timeout.
    """

    def __init__(self, source: str, flags: str) -> None:
        import regex
        import regress

        from vally.support.js_regex_translation import translate_pattern

        self.source = body = source
        if inline_flags := _LEADING_FLAGS.match(source):
            body, flags = source[inline_flags.end() :], flags + inline_flags[1]
        try:
            if len(body) > MAX_PATTERN_LENGTH:
                raise ValueError(f"it is over {MAX_PATTERN_LENGTH:,} characters long")
            regress.Regex(body)
            self._regex = regex.compile(translate_pattern(_to_code_units(body), flags), regex.V0)
        except (regress.RegressError, regex.error, ValueError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise PatternError(
                f"/{truncate_text(source, 80)}/ is not a valid JavaScript regular expression: {reason}"
            ) from None

    def search(self, text: str) -> RegexMatch | None:
        return _convert_match(self._run_search(text, self._regex.search), text)

    def has_match(self, text: str) -> bool:
        return self._run_search(text, self._regex.search) is not None

    def find_match_offset(self, text: str) -> int:
        match = self._run_search(text, self._regex.search)
        return -1 if match is None else _get_match_offset(match, text)

    def search_last(self, text: str) -> RegexMatch | None:
        return _convert_match(self._run_search(text, self._find_last_match), text)

    def _find_last_match(self, units: str, *_: object) -> Any:
        last_match = None
        for match in self._regex.finditer(units, timeout=SEARCH_TIMEOUT_SECONDS):
            # A pattern such as `(.*)` also matches the empty text after its last real match.
            if match[0] or last_match is None or not last_match[0]:
                last_match = match
        return last_match

    def _run_search(self, text: str, search: Callable[..., Any]) -> Any:
        """Return the result of `search` on the code units of `text`."""
        try:
            # `pos`, `endpos`, `concurrent`, `partial` and `timeout`. A keyword doubles a short search's time.
            return search(_to_code_units(text), None, None, None, False, SEARCH_TIMEOUT_SECONDS)
        except TimeoutError, MemoryError:
            raise GraderError(
                f"/{truncate_text(self.source, 80)}/ was stopped: "
                f"it backtracks too much on {len(text):,} characters. "
                "Avoid nested or overlapping repeats, such as (a+)+ or .*.*"
            ) from None


def _get_match_offset(match: Any, text: str) -> int:
    """Return the offset in `text` of `match`, which is a match in its code units."""
    start: int = match.start()
    return start if len(match.string) == len(text) else len(_from_code_units(match.string[:start]))


def _convert_match(match: Any, text: str) -> RegexMatch | None:
    if match is None:
        return None
    if len(match.string) == len(text):
        return RegexMatch(match[0], match.start(), match.groups())
    groups = tuple(group and _from_code_units(group) for group in match.groups())
    return RegexMatch(_from_code_units(match[0]), _get_match_offset(match, text), groups)


def _to_code_units(text: str) -> str:
    """Convert `text` to UTF-16 code units, in which an astral character is a surrogate pair."""
    return text if text.isascii() else _split_astral_characters(text)


# Consecutive graders search the same output.
@lru_cache(maxsize=1)
def _split_astral_characters(text: str) -> str:
    # Encoding is several times faster than a search that finds nothing.
    if len(text.encode("utf-16-le", "surrogatepass")) == 2 * len(text):
        return text
    pieces = _ASTRAL_CHARACTER.split(text)
    pieces[1::2] = map(_to_surrogate_pair, pieces[1::2])
    return "".join(pieces)


@lru_cache(maxsize=1024)
def _to_surrogate_pair(character: str) -> str:
    high, low = divmod(ord(character) - 0x10000, 0x400)
    return chr(0xD800 + high) + chr(0xDC00 + low)


def _from_code_units(units: str) -> str:
    return units.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
