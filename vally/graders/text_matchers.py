"""Substring and regex matchers for the graders that search text."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from typing import override

from vally.graders.base import result
from vally.graders.excerpts import format_match_context, format_search_value, format_text_start
from vally.records.results import GraderResult
from vally.support.js_regex import compile_pattern
from vally.support.text import escape_invisible_characters

# Lowercasing non-ASCII text is slow, and consecutive graders search the same output.
_to_lowercase_cached = lru_cache(maxsize=1)(str.lower)
# Up to this many substrings of one length, a scan for each is faster than a lookup at every offset.
_MAX_SCAN_COUNT = 32


class TextMatcher:
    """The base class of searches for a substring or a regex."""

    #: The substring or pattern as it appears in evidence.
    label: str
    is_ascii: bool

    def find_match_offset(self, text: str) -> int:
        """Return the offset of the first match in `text`, or -1."""
        raise NotImplementedError

    def has_match(self, text: str) -> bool:
        """Return whether `text` has a match."""
        return self.find_match_offset(text) >= 0

    def has_relevant_decoding_error(self, text: str) -> bool:
        """Return whether `text` has U+FFFD characters that could replace a non-ASCII match.

        Such characters result from decoding a legacy encoding, such as Latin-1, as UTF-8.
        """
        return not self.is_ascii and "\ufffd" in text and "\0" not in text

    def grade_text(
        self, text: str, location: str, negate: bool, describe: Callable[[str], str] = format_text_start
    ) -> GraderResult:
        """Search `text`, and return a result that passes on a match, or with `negate` on no match.

        The evidence names `location`. A failure includes the match context or `describe(text)`.
        """
        if not negate and self.has_match(text):
            return result(True, f"{self.label} found in {location}")
        if negate and (start := self.find_match_offset(text)) >= 0:
            return result(False, f"{self.label} found in {location}: {format_match_context(text, start)}")
        evidence = f"{self.label} not found in {location}"
        return result(negate, evidence if negate else f"{evidence}; {describe(text)}")


class SubstringMatcher(TextMatcher):
    """Matches the literal `text`."""

    def __init__(self, text: str, case_sensitive: bool = True) -> None:
        self.text = text
        self.label = format_search_value(text)
        self.is_ascii = text.isascii()
        self._lowercase_text = None if case_sensitive else text.lower()

    @cached_property
    def _required_characters(self) -> list[tuple[str, str]]:
        # No other character has an ASCII lowercase form, except the Kelvin sign and the dotted capital I.
        return [
            (character, character.upper())
            for character in dict.fromkeys(self.text.lower())
            if character.isascii() and character not in "ki"
        ]

    @override
    def find_match_offset(self, text: str) -> int:
        if self._lowercase_text is None:
            return text.find(self.text)
        if text.isascii():
            return text.lower().find(self._lowercase_text)
        # Text in another script often lacks one of the characters, which is much faster to determine.
        for lowercase, uppercase in self._required_characters:
            if lowercase not in text and uppercase not in text:
                return -1
        return _to_lowercase_cached(text).find(self._lowercase_text)


class RegexMatcher(TextMatcher):
    """Matches the JavaScript regex `pattern`."""

    def __init__(self, pattern: str) -> None:
        self.label = f"/{escape_invisible_characters(pattern)}/"
        self.is_ascii = pattern.isascii()
        self._pattern = compile_pattern(pattern)

    @override
    def find_match_offset(self, text: str) -> int:
        return self._pattern.find_match_offset(text)

    @override
    def has_match(self, text: str) -> bool:
        return self._pattern.has_match(text)


class SubstringSet:
    """A set of substrings whose search time depends on their lengths, not on their count."""

    def __init__(self) -> None:
        self._values_by_length: dict[int, dict[str, None]] = {}

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._values_by_length.values())

    def add(self, value: str) -> None:
        """Add the substring `value`."""
        self._values_by_length.setdefault(len(value), {})[value] = None

    def find_first_match(self, text: str) -> str | None:
        """Return a member that occurs in `text`, or None."""
        for length, values in self._values_by_length.items():
            if len(values) <= _MAX_SCAN_COUNT:
                matches = (value for value in values if value in text)
            else:
                windows = (text[start : start + length] for start in range(len(text) - length + 1))
                matches = (window for window in windows if window in values)
            if match := next(matches, None):
                return match
        return None
