"""Parsing of numbers in natural-language text to exact values."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import filterfalse, islice
from typing import Literal, NamedTuple

from vally.graders.excerpts import format_search_value, format_text_end
from vally.graders.extraction import NoAnswerError
from vally.graders.markup import find_last_box, strip_markup

DecimalSeparator = Literal[".", ","]

_MAX_TOKEN_LENGTH = 400
_CONTEXT_LENGTH = 40
_CURRENCY = "[$€£¥₹₩₽¢]"
_GROUP_SEPARATORS = " '\u2019_"
_SCALE_EXPONENTS = {
    "hundred": 2,
    "thousand": 3,
    "million": 6,
    "billion": 9,
    "trillion": 12,
    "k": 3,
    "m": 6,
    "b": 9,
    "bn": 9,
}
_SUPERSCRIPT_TO_ASCII = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")

# It includes every adjacent separator, so that `1,2` is one invalid token and not the number 2.
_DIGITS = rf"(?:\d{{1,3}}(?:[{_GROUP_SEPARATORS}]\d{{3}}(?![\d/]))++|\d++|(?<![\w.)])(?=\.\d))(?:[.,]\d++)*+"
_TOKEN = re.compile(
    rf"""
    (?=[-\u2013\d.]|{_CURRENCY}|\ -|negative|minus)  # Rejects most positions at once.
    (?P<sign>(?<![\w)\]}}%-])[-\u2013]|(?<=[={{])\ ?-\ |\b(?:negative|minus)\ )?
    (?P<currency>{_CURRENCY}\ ?(?P<inner_sign>-)?)?
    (?:(?P<whole>\d++)\ (?=\d+/\d))?
    (?P<digits>{_DIGITS})
    (?:\ ?/\ ?(?P<denominator>{_DIGITS}))?
    (?:e(?P<exponent>[-+]?\d++)|\ ?[x\u00d7*·]\ ?10\^[{{(]?(?P<power>[-+]?\d++)[}})]?)?
    (?:\ ?(?P<scale>hundred|thousand|million|billion|trillion)\b
    |(?P<suffix>(?(currency)(?:k|m|bn?)|(?-i:k)))\b)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_DIGIT_FORMATS = {
    point: re.compile(
        rf"(?P<integer>\d*|(?!0)\d{{1,3}}(?P<group>[{group}{_GROUP_SEPARATORS}])"
        rf"(?:(?:\d{{3}}(?P=group))*|(?:\d\d(?P=group))*)\d{{3}})(?:[{point}](?P<fraction>\d+))?"
    )
    for point, group in (".,", ",.")
}
#: Matches the text before digits that belong to a name or a unit, such as `CO2` and `cm^2`.
_NAME_PREFIX = re.compile(r"(?:(?<![\dA-Za-z])(?!Rs|USD|EUR|GBP)[A-Za-z]+_?|[A-Za-z] ?\^)[{]?\Z")
#: Matches the text before a number that is an operand, or a side of an inequality.
_OPERAND_PREFIX = re.compile(
    r"(?:[\d)}%] ?(?:[-+*/\u00d7÷·\u2013\u2014~x]|\*\*|plus|times) ?[({]?|\d:|\d "
    r"|[/^√±] ?[({]?|\}\{|\b[a-z] ?[-+] ?"
    r"|(?:sqrt|log|ln|sin|cos|tan)(?:\[\d\])? ?[({]?|[≠≤≥] ?"
    r"|(?<![\w</])(?:[a-z]|\d+) ?[<>]=? ?)\Z"
)
_OPERAND_SUFFIX = re.compile(
    r" ?(?:\^|π|√|\\(?:pi|sqrt|frac)|[-+*/] ?(?:π|\\[a-z]|[a-z]\b(?<![adghlms])))|\}\{"
    r"|[ixyz]\}| and (?:an?|one|two|three)[ -](?:half|thirds?|quarters?)\b"
    r"| (?:hundred|thousand|[mb]illion)\b"
)
_NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen"
    "|seventeen|eighteen|nineteen|twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
)
_NUMBER_WORD_VALUES = dict(zip(_NUMBER_WORDS.split("|"), [*range(20), *range(20, 100, 10)], strict=True))
_NUMBER_WORD = f"(?P<word>{_NUMBER_WORDS})"
#: Matches the text before a number that is a bound, is negated, or is the alternative to a number word.
#: A box declares the answer, as in `at least \boxed{18}`, so only a negation applies across its brace.
_HEDGE_PREFIX = re.compile(
    r"(?:\b(?:than|at (?:the )?(?:very )?(?:least|most)|(?:minimum|maximum|upwards|in excess) of|exceeds?"
    r"|over|under|(?<!the )(?:above|below)|up to"
    rf"|{_NUMBER_WORD} or)(?: about| around| approximately| roughly)? "
    r"|(?:\b(?:not|cannot|never|nor|instead of|anything but)|n['\u2019]t)"
    r"(?: (?:be|equal|to|exactly|quite|really|actually|think[a-z' ]{1,20}(?:is|'s)))* [*_]?\{?"
    r"|(?:[ :({]\"?[<>]=?|(?<![^\n])(?:<=?|>=)|(?<![\d)])!=) ?|(?<![^\n])>)\Z",
    re.IGNORECASE,
)
#: Matches the text before a number in which a word of `_HEDGE_PREFIX` does not state a bound.
_IDIOM_PREFIX = re.compile(
    r"\b(?:(?:add|sum|total|round|c[ao]me)\w*(?: it| this| that)? up to|(?:left|hand\w*|carr\w+) over"
    r"|(?:attain|achiev|reach)\w* (?:an?|its) (?:\w+ )?(?:minimum|maximum) of|none other than"
    r"|as \w+ (?:above|below)) \Z",
    re.IGNORECASE,
)
#: Matches the text after a number, and after its unit, that makes it a bound or negates it.
_HEDGE_SUFFIX = re.compile(
    r"\+(?! ?[\d(])|(?: ?%| [a-z]+)?,? \(?(?:"
    rf"or (?:more|less|fewer|greater|higher|lower|above|below|over|under|{_NUMBER_WORD}(?![ -][a-z]))\b"
    r"|and (?:up|above|over)\b(?! \w)|at (?:least|most)\b(?! \w)"
    r"|is (?:wrong|incorrect|not (?:correct|right|the answer))\b)",
    re.IGNORECASE,
)
#: The text between two alternative answers.
_ALTERNATIVE_GAP = re.compile(
    r"(?P<unit> ?%| [a-z]+)??[}),]* ?\(?(?:(?:and/)?or,?\s(?:maybe |perhaps |possibly |else )?"
    r"|maybe |perhaps |possibly )\$*(?:[a-z] ?= ?)?\{?",
    re.IGNORECASE,
)
_UNIT_START = re.compile(r" ?(?!(?:if|when|unless|depending|assuming)\b)[^\s.,;!?)}]")
_RANGE_GAP = re.compile(r"%? (to|and) ")
_CHANGE_PREFIX = re.compile(r"\b(?:from|round\w*|add\w*) \Z", re.IGNORECASE)


class Number(NamedTuple):
    """A number, and the text that it was parsed from."""

    value: Fraction
    text: str


@lru_cache(maxsize=1024)
def parse_number(text: str, decimal_separator: DecimalSeparator = ".") -> Fraction | None:
    """Return the value of `text`, or None unless it is one number, with an optional currency or `%`."""
    text = _normalize_notation(text).strip("{} \t\r\n").removeprefix("+")
    token = _TOKEN.fullmatch(re.sub(rf" ?(?:%|{_CURRENCY})\Z", "", text))
    return token and _evaluate_token(token, decimal_separator)


def find_final_number(output: str, decimal_separator: DecimalSeparator = ".") -> Number:
    """Return the number in the last LaTeX box of `output`, or else its last number.

    Raises:
        NoAnswerError: There is no number, or the number is malformed, negated, an operand, a bound
            or one of several alternatives.
    """
    box_start, box_end = find_last_box(output) or (0, None)
    prefix = _normalize_notation(output[:box_start])
    text = prefix + _normalize_notation(output[box_start:box_end])
    tokens = list(islice(filterfalse(_is_part_of_name, _iterate_tokens_backward(text)), 3))[::-1]
    if not tokens or tokens[-1].end() <= len(prefix):
        raise NoAnswerError(f"the answer has no number; {format_text_end(output[:box_end])}")
    last = tokens[-1]
    if (value := _evaluate_token(last, decimal_separator)) is None:
        raise NoAnswerError(
            f"{format_search_value(last[0])} is not a number with the decimal_separator {decimal_separator!r}"
        )
    has_several_in_box = (
        box_end is not None
        and len(tokens) > 1
        and tokens[-2].start() >= len(prefix)
        and "=" not in text[tokens[-2].end() : last.start()]
    )
    if (
        has_several_in_box
        or _is_operand(last)
        or _is_hedged(last, value)
        or _is_alternative(tokens, decimal_separator)
        or (box_end and _is_box_hedged(text[last.end() :], output[box_end:], value, decimal_separator))
    ):
        context = text[max(last.start() - _CONTEXT_LENGTH, 0) : last.end() + _CONTEXT_LENGTH]
        raise NoAnswerError(f"the answer does not end in a single number: {format_search_value(context)}")
    return Number(value, last[0].strip())


def _iterate_tokens_backward(text: str) -> Iterator[re.Match[str]]:
    """Yield the tokens of `text` from last to first.

    It scans one line at a time, because no token spans two lines.
    """
    end = len(text)
    while end > 0:
        start = text.rfind("\n", 0, end) + 1
        yield from reversed(list(_TOKEN.finditer(text, start, end)))
        end = start - 1


def _normalize_notation(text: str) -> str:
    """Convert the LaTeX and Unicode notations of numbers in `text` to ASCII."""
    text = strip_markup(text)
    if "\\" in text:
        text = re.sub(r"\\[dt]?frac", r"\\frac", text)
        text = re.sub(r"\\frac(?:\{(-?[\d.,]+)\}|(\d))(?:\{([\d.,]+)\}|(\d))", _format_fraction, text)
        text = re.sub(r"\^\{?\\circ\}?", "°", text)
        text = re.sub(r"\\(?:times|cdot)\b", "*", text).replace("\\pm", "±").replace("\\div", "/")
        text = re.sub(r"\\(?:neq?|leq?|geq?)\b", "≠", text)
    if not text.isascii():
        text = re.sub("[¼-¾⅐-⅞]", lambda match: f" {unicodedata.normalize('NFKC', match[0])}", text)
        text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda match: f"^{match[0].translate(_SUPERSCRIPT_TO_ASCII)}", text)
        text = re.sub("[\u2212\u2010\u2011\uff0d]", "-", text).replace("\u2044", "/")
    return re.sub(r"[^\S\n]+", " ", text)


def _format_fraction(match: re.Match[str]) -> str:
    is_mixed_number = match.string[match.start() - 1 : match.start()].isdigit()
    return f"{' ' if is_mixed_number else ''}{match[1] or match[2]}/{match[3] or match[4]}"


def _get_preceding_text(token: re.Match[str]) -> str:
    return token.string[max(token.start() - _CONTEXT_LENGTH, 0) : token.start()]


def _is_part_of_name(token: re.Match[str]) -> bool:
    if token["currency"] or not token.start() or token.string[token.start() - 1].isspace():
        return False
    prefix = _get_preceding_text(token)
    return bool(_NAME_PREFIX.search(prefix)) and not re.search(r"\\[a-z]+\{?\Z", prefix)


def _is_operand(token: re.Match[str]) -> bool:
    return bool(
        _OPERAND_PREFIX.search(_get_preceding_text(token)) or _OPERAND_SUFFIX.match(token.string, token.end())
    )


def _is_hedged(token: re.Match[str], value: Fraction) -> bool:
    """Return whether `token` is a bound or is negated, as in `at least 18`, `18 or more` and `not 18`."""
    prefix = _get_preceding_text(token)
    is_in_angle_brackets = prefix.endswith("<") and token.string.startswith(">", token.end())
    if _is_hedge(_HEDGE_PREFIX.search(prefix), value) and not (
        is_in_angle_brackets or _IDIOM_PREFIX.search(prefix)
    ):
        return True
    return _is_hedge(_HEDGE_SUFFIX.match(token.string, token.end()), value)


def _is_hedge(match: re.Match[str] | None, value: Fraction) -> bool:
    """Return whether there is a `match` that does not restate `value`, as `18 or eighteen` does."""
    return match is not None and _NUMBER_WORD_VALUES.get((match["word"] or "").lower()) != value


def _is_box_hedged(box_suffix: str, text: str, value: Fraction, decimal_separator: DecimalSeparator) -> bool:
    """Return whether `text`, which follows a box with `value`, starts like `or more` or `or 19`.

    A fraction, a percentage or a value in another unit restates `value`. `box_suffix` is the rest of the
    box after `value`, which can have the unit.
    """
    text = _normalize_notation(text[:_CONTEXT_LENGTH]).lstrip("$")
    if _is_hedge(_HEDGE_SUFFIX.match(text), value):
        return True
    gap = _ALTERNATIVE_GAP.match(text)
    if not (gap and (token := _TOKEN.match(text, gap.end()))) or text.startswith("%", token.end()):
        return False
    other = _evaluate_token(token, decimal_separator)
    is_other_integer = other is not None and other != value and other.is_integer() and value.is_integer()
    box_unit = re.fullmatch(r"( [a-z]+) ?\}", box_suffix)
    return is_other_integer and not _has_other_unit(token, box_unit[1] if box_unit else gap["unit"])


def _has_other_unit(token: re.Match[str], unit: str | None) -> bool:
    """Return whether `token` restates a number in `unit`, as in `120 minutes or 2 hours`."""
    following_text = token.string[token.end() : token.end() + _CONTEXT_LENGTH]
    if not unit or following_text.startswith(unit):
        return False
    return bool("%" in unit or token["currency"] or _UNIT_START.match(following_text))


def _is_alternative(tokens: list[re.Match[str]], decimal_separator: DecimalSeparator) -> bool:
    """Return whether the last of `tokens` ends a range, a list, or a phrase such as `17 or 18`."""
    if len(tokens) < 2:
        return False
    *earlier, previous, last = tokens
    text = last.string
    if _evaluate_token(previous, decimal_separator) == _evaluate_token(last, decimal_separator):
        return False
    gap = text[previous.end() : last.start()]
    if alternative := _ALTERNATIVE_GAP.fullmatch(gap):
        return not _has_other_unit(last, alternative["unit"])
    if earlier and text[earlier[0].end() : previous.start()] == ", " and gap in (", ", " and ", ", and "):
        return True
    if not (range_gap := _RANGE_GAP.fullmatch(gap)):
        return False
    prefix = _get_preceding_text(previous)
    return prefix.lower().endswith("between ") if range_gap[1] == "and" else not _CHANGE_PREFIX.search(prefix)


def _evaluate_token(token: re.Match[str], decimal_separator: DecimalSeparator) -> Fraction | None:
    if len(token[0]) > _MAX_TOKEN_LENGTH:
        return None
    numerator = _parse_digits(token["digits"], decimal_separator)
    denominator = _parse_digits(token["denominator"] or "1", decimal_separator)
    exponent = int(token["exponent"] or token["power"] or 0)
    if numerator is None or not denominator or abs(exponent) > _MAX_TOKEN_LENGTH:
        return None
    exponent += _SCALE_EXPONENTS.get((token["scale"] or token["suffix"] or "").lower(), 0)
    value = (int(token["whole"] or 0) + numerator / denominator) * Fraction(10) ** exponent
    return -value if token["sign"] or token["inner_sign"] else value


def _parse_digits(text: str, decimal_separator: DecimalSeparator) -> Fraction | None:
    if not (match := _DIGIT_FORMATS[decimal_separator].fullmatch(text)):
        return None
    fraction = match["fraction"] or ""
    return Fraction(int(re.sub(r"\D", "", match["integer"]) + fraction), 10 ** len(fraction))
