"""Lenient JSON decoding, and conversion of JSON values to text."""

import re
from typing import Any

import msgspec

from vally.errors import RecordError

MAX_DEPTH = 100

# Escaped backslashes and surrogate pairs are matched first, so that the group captures only lone surrogates.
_SURROGATE = re.compile(
    rb"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)
# msgspec rejects an integer of over 4,300 digits only if it decodes it. Every 64th byte of one is a digit.
_SAMPLE_STRIDE_BYTES = 64
_LONG_INTEGER_SAMPLE = b"0" * 66
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
# With the hook, 1e999 is infinity, as in JavaScript, and not an error.
_UNTYPED_DECODER = msgspec.json.Decoder(float_hook=float)
encode_json = msgspec.json.Encoder().encode


def repair_unicode(data: bytes) -> bytes:
    """Replace lone surrogates and invalid UTF-8 in `data`, which msgspec rejects, with U+FFFD."""
    valid = data.decode(errors="replace").encode()
    if rb"\ud" not in valid and rb"\uD" not in valid:
        return valid
    return _SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], valid)


def decode_typed_json[T](data: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode one JSON value with `decoder`. Raise `RecordError` if `data` is invalid."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError, UnicodeDecodeError:
            return decoder.decode(repair_unicode(bytes(data)))
    except msgspec.ValidationError as error:
        raise RecordError(str(error)) from None
    except msgspec.DecodeError as error:
        raise RecordError(f"not valid JSON ({error})") from None
    except RecursionError:
        raise RecordError("the JSON is nested too deeply") from None


def try_decode_subset[T](data: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[T]) -> T | None:
    """Decode `data` with a `decoder` that skips some fields.

    Return `None` if decoding fails, or if the skipped fields might be invalid. The caller then decodes all of
    `data`, which repairs it or reports the error.
    """
    if _LONG_INTEGER_SAMPLE in bytes(data)[::_SAMPLE_STRIDE_BYTES].translate(_DIGITS_TO_ZERO):
        return None
    try:
        return decoder.decode(data)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return None


def decode_json(data: bytes | msgspec.Raw) -> Any:
    """Decode one JSON value to built-in types. Raise `RecordError` if `data` is invalid."""
    return decode_typed_json(data, _UNTYPED_DECODER)


def decode_user_json(text: str) -> Any:
    """Decode the JSON `text`. Raise `RecordError` if it is invalid or exceeds `MAX_DEPTH`.

    The depth limit makes the result safe to traverse recursively.
    """
    level = [value := decode_json(text.encode())]
    for _ in range(MAX_DEPTH):
        containers = (
            node.values() if isinstance(node, dict) else node
            for node in level
            if isinstance(node, dict | list)
        )
        if not (level := [item for items in containers for item in items]):
            return value
    raise RecordError(f"the JSON is nested over {MAX_DEPTH} levels deep. Flatten it")


def get_nested_value(value: Any, *keys: str) -> Any:
    """Return the value at the path `keys`, or `None` if a key is missing or its parent is not a dict."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def encode_indented_json(value: object) -> bytes:
    """Encode `value` as indented JSON with a trailing newline."""
    return msgspec.json.format(encode_json(value)) + b"\n"


def to_text(value: object) -> str:
    """Convert `value` to text: a string is unchanged, `None` is empty, and any other value is JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else encode_json(value).decode()


def normalize_number(value: Any) -> Any:
    """Return `value` as an `int` if it is an integral float below 1e21, otherwise unchanged.

    JSON has one number type, so `2.0` equals `2`.
    """
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e21 else value


def format_argument(value: object) -> str:
    """Format the tool argument `value` for pattern matching. A non-string becomes compact JSON."""
    return value if isinstance(value, str) else encode_json(normalize_number(value)).decode()
