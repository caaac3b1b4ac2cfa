"""The encodings in which a program can print a secret: escaped, URL-encoded and base64."""

import json
import re
from abc import ABC, abstractmethod
from binascii import b2a_base64
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import override

_URL_SAFE = str.maketrans("+/", "-_")
_UNESCAPED = re.compile(r"[A-Za-z0-9]+")
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_HTML_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
# Up to three layers of JSON.
_BACKSLASHES = r"\\{1,7}"
# `base64` breaks its lines, which may then be escaped, indented, joined or part of a diff.
_LINE_BREAK = rf"(?:(?:\r?\n|(?:{_BACKSLASHES}r)?{_BACKSLASHES}n)[-+]?[ \t]*| )"
_PROBE_LENGTH = 16
#: A shorter fragment next to a truncation marker could be ordinary text.
_MIN_FRAGMENT_LENGTH = 8


class EncodedSecret(ABC):
    """A family of encoded forms of one secret.

    Each form contains one of the `probes` substrings, so most text needs no regex search.
    """

    def __init__(self, text: str, probes: set[str]) -> None:
        self.text = text
        self._probes = list(probes)
        self.byte_probes = [probe.encode() for probe in probes]

    @abstractmethod
    def _build_pattern(self, text: str) -> str:
        """Return a regular expression that matches the encoded forms of `text`."""

    @abstractmethod
    def compute_fragment_lengths(self, before: str, after: str) -> tuple[int, int]:
        """Return the lengths of the secret's fragments at the end of `before` and the start of `after`."""

    @property
    def probe_choices(self) -> list[list[bytes]]:
        """Alternative lists of probes. Every form contains at least one probe of each list."""
        return [self.byte_probes]

    @cached_property
    def common_forms(self) -> set[str]:
        """The forms that are also recognized when truncated."""
        return {self.text}

    @cached_property
    def _text_regex(self) -> re.Pattern[str]:
        return re.compile(self._build_pattern(self.text))

    @cached_property
    def _bytes_regex(self) -> re.Pattern[bytes]:
        return re.compile(self._build_pattern(self.text).encode())

    def has_probe_in(self, text: str) -> bool:
        """Return whether `text` contains a probe, which is necessary for a match."""
        for probe in self._probes:  # noqa: SIM110 (faster than `any`, and called for every string)
            if probe in text:
                return True
        return False

    def mask_text(self, text: str, mask: str) -> str:
        """Replace each encoded form of the secret in `text` with `mask`."""
        return self._text_regex.sub(mask, text)

    def mask_bytes(self, data: bytes, mask: bytes) -> bytes:
        """Replace each encoded form of the secret in `data` with `mask`."""
        return self._bytes_regex.sub(mask, data) if self.has_match_in(data) else data

    def has_match_in(self, data: bytes) -> bool:
        """Return whether `data` contains an encoded form of the secret."""
        return any(probe in data for probe in self.byte_probes) and bool(self._bytes_regex.search(data))


class EscapedSecret(EncodedSecret):
    """A secret as plain text, or with any of its symbols escaped for JSON, a URL, a shell or HTML."""

    def __init__(self, value: str) -> None:
        super().__init__(value, {max(_UNESCAPED.findall(value), key=len, default="")})

    @property
    @override
    def probe_choices(self) -> list[list[bytes]]:
        return [[run.encode()] for run in _UNESCAPED.findall(self.text)]

    def _build_pattern(self, text: str) -> str:
        return "".join(
            char if _UNESCAPED.match(char) else f"(?:{'|'.join(_generate_escape_patterns(char))})"
            for char in text
        )

    @cached_property
    @override
    def common_forms(self) -> set[str]:
        from urllib.parse import quote, quote_plus

        text = self.text
        json_forms = (json.dumps(text, ensure_ascii=ensure_ascii)[1:-1] for ensure_ascii in (True, False))
        return {text, *json_forms, quote(text), quote(text, safe=""), quote_plus(text)}

    @override
    def compute_fragment_lengths(self, before: str, after: str) -> tuple[int, int]:
        return (
            max(len(_find_prefix(form, before)) for form in self.common_forms),
            max(len(_find_suffix(form, after)) for form in self.common_forms),
        )


class Base64Secret(EncodedSecret):
    """A secret in base64 at one of three alignments, without the characters that adjacent bytes affect."""

    def __init__(self, value: str, shift: int) -> None:
        data = bytes(shift) + value.encode()
        text = b2a_base64(data).decode()[(shift * 8 + 5) // 6 : len(data) * 8 // 6]
        # A line break can split one of two adjacent probes, but not both.
        probe_length = min(_PROBE_LENGTH, len(text) // 2)
        super().__init__(
            text,
            {
                max(re.split("[+/]", text[offset : offset + probe_length]), key=len)
                for offset in (0, probe_length)
            },
        )

    def _build_pattern(self, text: str) -> str:
        symbol_patterns = {
            char: f"(?:{char.translate(_URL_SAFE)}|{'|'.join(_generate_escape_patterns(char))})"
            for char in "+/"
        }
        return f"{_LINE_BREAK}?".join(symbol_patterns.get(char, char) for char in text)

    @override
    def compute_fragment_lengths(self, before: str, after: str) -> tuple[int, int]:
        before, after = before[-2 * len(self.text) :], after[: 2 * len(self.text)]
        prefix = _find_prefix(self.text, remove_line_breaks(before))
        suffix = _find_suffix(self.text, remove_line_breaks(after))
        prefix_match = prefix and re.search(rf"{self._build_pattern(prefix)}{_LINE_BREAK}?\Z", before)
        suffix_match = suffix and re.match(f"{_LINE_BREAK}?{self._build_pattern(suffix)}", after)
        return len(prefix_match[0]) if prefix_match else 0, len(suffix_match[0]) if suffix_match else 0


class FragmentIndex:
    """An index of forms by substring, which quickly excludes most truncation points."""

    def __init__(self) -> None:
        self._forms: dict[str, list[EncodedSecret]] = {}

    def add(self, form: EncodedSecret) -> None:
        """Index the substrings of `form`."""
        for fragment in {
            text[offset : offset + _MIN_FRAGMENT_LENGTH]
            for text in form.common_forms
            for offset in range(len(text) - _MIN_FRAGMENT_LENGTH + 1)
        }:
            self._forms.setdefault(fragment, []).append(form)

    def find_candidates(self, before: str, after: str) -> list[EncodedSecret]:
        """Return the forms that may have a fragment at the end of `before` or at the start of `after`."""
        fragments = (
            *_list_end_fragments(before[-_PROBE_LENGTH * 2 :]),
            *_list_start_fragments(after[: _PROBE_LENGTH * 2]),
        )
        if self._forms.keys().isdisjoint(fragments):
            return []
        return list(dict.fromkeys(form for fragment in fragments for form in self._forms.get(fragment, ())))


# Most truncation markers are in the names of graders, which recur in every record.
@lru_cache(maxsize=1024)
def _list_end_fragments(text: str) -> tuple[str, str]:
    return text[-_MIN_FRAGMENT_LENGTH:], remove_line_breaks(text)[-_MIN_FRAGMENT_LENGTH:]


@lru_cache(maxsize=1024)
def _list_start_fragments(text: str) -> tuple[str, str]:
    return text[:_MIN_FRAGMENT_LENGTH], remove_line_breaks(text)[:_MIN_FRAGMENT_LENGTH]


def remove_line_breaks(text: str) -> str:
    """Remove the literal and escaped line breaks from `text`, which is wrapped base64."""
    return re.sub(_LINE_BREAK, "", text)


def _find_prefix(form: str, before: str) -> str:
    """Return the longest prefix of `form` that `before` ends with."""
    search_end, fragment = len(form), before[-_MIN_FRAGMENT_LENGTH:]
    while len(fragment) == _MIN_FRAGMENT_LENGTH and (offset := form.rfind(fragment, 0, search_end)) >= 0:
        if before.endswith(prefix := form[: offset + _MIN_FRAGMENT_LENGTH]):
            return prefix
        search_end = len(prefix) - 1
    return ""


def _find_suffix(form: str, after: str) -> str:
    return _find_prefix(form[::-1], after[: len(form)][::-1])[::-1]


def _generate_escape_patterns(char: str) -> Iterator[str]:
    units = char.encode("utf-16-be").hex(" ", 2).split()
    yield "".join(f"{_BACKSLASHES}u(?i:{unit})" for unit in units)
    yield "".join(f"%(?:25)?(?i:{byte:02x})" for byte in char.encode())
    yield f"&#(?:0*{ord(char)}|(?i:x0*{ord(char):x}));"
    if char in _HTML_ENTITIES:
        yield f"&(?:amp;)?{_HTML_ENTITIES[char]};"
    if char == "\\":
        yield r"\\{8}|\\{4}|\\{2}"
    elif char.isascii():
        yield _BACKSLASHES + re.escape(_SHORT_ESCAPES.get(char, char))
    else:
        yield "".join(f"{_BACKSLASHES}{byte:o}" for byte in char.encode())
    if char == " ":
        yield r"\+"
    elif char == "'":
        # A shell closes the single-quoted string, quotes the apostrophe, and reopens the string.
        yield rf"""'{_BACKSLASHES}''|'\\{{0,7}}"'+\\{{0,7}}"'?"""
    yield re.escape(char)
