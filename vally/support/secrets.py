"""Masking of secret values in stored and displayed data."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from vally.support.json_codec import decode_json, encode_json
from vally.support.secret_detection import Span, find_output_spans, find_variable_secrets, has_output_secret
from vally.support.secret_detection import is_secret_name as is_secret_name

if TYPE_CHECKING:
    from vally.support.secret_encodings import EncodedSecret, FragmentIndex
    from vally.support.secret_index import SecretIndex


REDACTED = "[REDACTED]"
# A shorter value, such as `1` or `true`, occurs in ordinary text and protects nothing.
MIN_SECRET_LENGTH = 8
# A shorter word or number can be a placeholder key, such as `ollama`. A mix with other characters is not.
_MIN_MIXED_SECRET_LENGTH = 6
# A diff or a log indents each line of a key, so the lines are masked too, unless they could be ordinary text.
_MIN_LINE_LENGTH = 16
_TRUNCATION_MARKER = "…"
_WORD = re.compile(r"[A-Za-z_]+")


def _can_be_masked(value: str) -> bool:
    is_mixed = any(map(str.isalpha, value)) and not value.isalpha()
    return len(value) >= (_MIN_MIXED_SECRET_LENGTH if is_mixed else MIN_SECRET_LENGTH)


def redact_spans(text: str, spans: Iterable[Span]) -> str:
    """Replace each of `spans` in `text` with `[REDACTED]`. Overlapping spans share one mask."""
    pieces, offset = [], 0
    for start, end in sorted(spans):
        if start >= offset:
            pieces += [text[offset:start], REDACTED]
        offset = max(offset, end)
    return "".join(pieces) + text[offset:]


def is_masked_match(recorded: object, current: object) -> bool:
    """Return whether `recorded` equals `current`, with `[REDACTED]` matching any text.

    No list of secrets is required, so the result is independent of key rotation and of the
    values that a previous run masked.
    """
    if isinstance(recorded, dict) and isinstance(current, dict):
        return recorded.keys() == current.keys() and all(
            is_masked_match(value, current[key]) for key, value in recorded.items()
        )
    if isinstance(recorded, list | tuple) and isinstance(current, list | tuple):
        return len(recorded) == len(current) and all(map(is_masked_match, recorded, current, strict=True))
    if isinstance(recorded, str) and isinstance(current, str) and REDACTED in recorded:
        from fnmatch import fnmatchcase
        from glob import escape

        return fnmatchcase(current, "*".join(map(escape, recorded.split(REDACTED))))
    return recorded == current


class Secrets:
    """The values to mask in one run. Known token formats and private keys are masked without being added."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._forms_by_value: dict[str, list[EncodedSecret]] = {}
        self._index: SecretIndex | None = None
        self._fragment_index: FragmentIndex | None = None
        self.add(values)

    @classmethod
    def from_environment(cls) -> Secrets:
        """Create an instance with the secrets of the process's environment variables."""
        return cls(secret for item in os.environ.items() for secret in find_variable_secrets(*item))

    def add(self, values: Iterable[str]) -> None:
        """Register each string in `values` that meets the minimum secret length."""
        for secret in (value.strip().encode(errors="replace").decode() for value in values):
            if secret not in self._forms_by_value and _can_be_masked(secret):
                self._add_value(secret)

    def _add_value(self, value: str) -> None:
        from vally.support.secret_encodings import Base64Secret, EscapedSecret
        from vally.support.secret_index import SecretIndex

        lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= _MIN_LINE_LENGTH]
        self._forms_by_value[value] = [
            *map(EscapedSecret, dict.fromkeys([value, *lines])),
            *(Base64Secret(value, shift) for shift in range(3)),
        ]
        self._index = self._index or SecretIndex()
        for form in self._forms_by_value[value]:
            self._index.add(form)
            if self._fragment_index:
                self._fragment_index.add(form)

    def mask(self, text: str) -> str:
        """Replace each secret in `text` with `[REDACTED]`."""
        text = self._mask_known_values(text)
        return redact_spans(text, spans) if (spans := find_output_spans(text)) else text

    def _mask_known_values(self, text: str) -> str:
        if self._index is None:
            return text
        if forms := [form for form in self._index.find_candidates(text) if form.has_probe_in(text)]:
            for form in _sort_forms_longest_first(forms):
                text = form.mask_text(text, REDACTED)
        return self._mask_fragments(text) if _TRUNCATION_MARKER in text else text

    def _mask_fragments(self, text: str) -> str:
        """Mask the prefix or suffix of a secret that remains next to a truncation marker."""
        if self._fragment_index is None:
            from vally.support.secret_encodings import FragmentIndex

            # A local variable, since another thread must not see a partial index.
            fragment_index = FragmentIndex()
            for forms in list(self._forms_by_value.values()):
                for form in forms:
                    fragment_index.add(form)
            self._fragment_index = fragment_index
        pieces = text.split(_TRUNCATION_MARKER)
        for index in range(1, len(pieces)):
            before, after = pieces[index - 1 : index + 1]
            if not (forms := self._fragment_index.find_candidates(before, after)):
                continue
            lengths = [form.compute_fragment_lengths(before, after) for form in forms]
            if start := max(start for start, _ in lengths):
                pieces[index - 1] = before[:-start] + REDACTED
            if end := max(end for _, end in lengths):
                pieces[index] = REDACTED + after[end:]
        return _TRUNCATION_MARKER.join(pieces)

    def _mask_key(self, key: Any) -> Any:
        """Mask the dict key `key`, unless it is one word: a secret can equal a field name."""
        return self.mask(key) if isinstance(key, str) and not _WORD.fullmatch(key) else key

    def mask_bytes(self, data: bytes) -> bytes:
        """Replace each secret in `data` with `[REDACTED]`.

        Use `mask_json` for JSON, because this method can make it invalid.
        """
        for form in _sort_forms_longest_first(self._index.find_candidates(data)) if self._index else ():
            data = form.mask_bytes(data, REDACTED.encode())
        if not has_output_secret(data):
            return data
        text = data.decode(errors="surrogateescape")
        return redact_spans(text, find_output_spans(text)).encode(errors="surrogateescape")

    def mask_json(self, data: bytes) -> bytes:
        """Mask the strings in the JSON document `data`, preserving its structure and numbers."""
        return encode_json(self.mask_value(decode_json(data))) if self.has_secret_in(data) else data

    def mask_value(self, value: Any) -> Any:
        """Return a copy of the JSON-like `value` with its strings and keys masked."""
        if isinstance(value, dict):
            return {self._mask_key(key): self.mask_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_value(item) for item in value]
        return self.mask(value) if isinstance(value, str) else value

    def mask_record[S: msgspec.Struct](self, record: S) -> S:
        """Return a copy of `record` with its strings masked."""
        return msgspec.convert(self.mask_value(msgspec.to_builtins(record)), type(record))

    def has_secret_in(self, data: bytes) -> bool:
        """Return whether `data` contains an added value, a known token format or a private key."""
        return self.has_known_value_in(data) or has_output_secret(data)

    @property
    def has_known_values(self) -> bool:
        """Whether any value has been added."""
        return self._index is not None

    def has_known_value_in(self, data: bytes) -> bool:
        """Return whether `data` contains an added value. Token formats are ignored."""
        if self._index is None:
            return False
        for form in self._index.find_candidates(data):
            for probe in form.byte_probes:
                if probe in data and form.has_match_in(data):
                    return True
        if _TRUNCATION_MARKER.encode() not in data:
            return False
        text = data.decode(errors="replace")
        return self._mask_fragments(text) != text

    def find_known_values(self, data: bytes) -> list[str]:
        """Return the added values that occur in `data`, in any encoding."""
        return [
            value
            for value, forms in self._forms_by_value.items()
            if any(form.has_match_in(data) for form in forms)
        ]


def _sort_forms_longest_first(forms: Iterable[EncodedSecret]) -> list[EncodedSecret]:
    """Order `forms` so that a secret that contains another secret is masked completely."""
    return sorted(forms, key=lambda form: len(form.text), reverse=True)
