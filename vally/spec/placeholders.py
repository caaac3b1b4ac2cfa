"""Substitution of `${NAME}` and `${NAME=default}` in the text of a spec.

Each placeholder is replaced by a token before the YAML is parsed, and substituted afterwards, per scalar.
A placeholder is therefore valid where braces are not, and no value can change the YAML structure.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from vally.spec.yamlfile import parse_scalar
from vally.support.text import to_single_line

NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]*"
_SYNTAX = re.compile(
    rf"\$(?P<escaped>\$\{{(?:{NAME_PATTERN}\}})?)"
    rf"|\$\{{(?P<name>{NAME_PATTERN})(?:=(?P<default>[^}}\r\n]*))?\}}"
    # Anything else is malformed. Its token must not consume the quote that ends its scalar.
    r"""|\$\{(?:[^}\r\n"']{0,200}\})?"""
)
# A token is a Unicode noncharacter and two private-use digits, padded to preserve column numbers.
_START, _PAD, _ZERO, _BASE = "\ufdd0", "\ufdd1", 0xE000, 6400
_TOKEN = re.compile(f"{_START}..{_PAD}*")


def has_token(masked: str) -> bool:
    """Return whether `masked` contains a placeholder token."""
    return _START in masked


class Placeholder(NamedTuple):
    """A parsed placeholder. It is malformed if it has neither `name` nor `escaped`."""

    source_text: str
    name: str | None
    default: str | None
    escaped: str | None


class Template:
    """A text whose placeholders are replaced by tokens."""

    def __init__(self, text: str) -> None:
        self._last_brace = text.rfind("}")
        self._tokens: dict[str, str] = {}
        self._placeholders: dict[str, Placeholder] = {}
        #: The text with tokens in place of the placeholders.
        self.masked = _SYNTAX.sub(self._mask_placeholder, text)

    def __bool__(self) -> bool:
        return bool(self._tokens)

    def _mask_placeholder(self, match: re.Match[str]) -> str:
        source_text = match[0]
        # As in Microsoft Vally, an unclosed `${` is literal text.
        if source_text == "${" and match.start() > self._last_brace:
            return source_text
        if source_text not in self._tokens:
            serial = "".join(chr(_ZERO + digit) for digit in divmod(len(self._tokens), _BASE))
            token = (_START + serial).ljust(len(source_text), _PAD)
            self._tokens[source_text] = token
            self._placeholders[token] = Placeholder(source_text, *match.group("name", "default", "escaped"))
        return self._tokens[source_text]

    def get_token(self, placeholder: Placeholder) -> str:
        """Return the token that replaces `placeholder`."""
        return self._tokens[placeholder.source_text]

    def restore_placeholders(self, masked: str) -> str:
        """Replace the tokens in `masked` with their original placeholder text."""
        return _TOKEN.sub(lambda match: self._placeholders.get(match[0], (match[0],))[0], masked)

    def find_placeholders(self, masked: str) -> list[Placeholder]:
        """Return the named placeholders in `masked`. Raises `ValueError` if one is malformed."""
        placeholders = [
            self._placeholders[token] for token in _TOKEN.findall(masked) if token in self._placeholders
        ]
        for placeholder in placeholders:
            if not (placeholder.name or placeholder.escaped):
                source_text = to_single_line(placeholder.source_text, 60)
                raise ValueError(
                    f"{source_text} is not ${{NAME}} or ${{NAME=default}}. "
                    f"To keep it as text, write ${source_text}."
                )
        return [placeholder for placeholder in placeholders if placeholder.name]

    def substitute_values(self, values: Mapping[str, str], masked: str, plain: bool = False) -> Any:
        """Return the value of the scalar `masked`, with `values` substituted.

        An unquoted scalar that consists of one placeholder may become a number or a boolean.
        """
        if _START not in masked:
            return parse_scalar(masked, plain)

        def resolve_token(match: re.Match[str]) -> str:
            if not (placeholder := self._placeholders.get(match[0])):
                return match[0]
            return placeholder.escaped or values.get(placeholder.name or "", placeholder.default or "")

        text = _TOKEN.sub(resolve_token, masked)
        typed = parse_scalar(text, plain and masked in self._placeholders)
        return text if typed is None else typed
