"""Detection of the one choice that an answer selects."""

import re
from functools import lru_cache

from vally.graders.excerpts import format_search_value, format_text_end
from vally.graders.extraction import NoAnswerError
from vally.graders.markup import strip_markup

_OPENING = r"""[\s(\[{"'\u201c\u2018*_#>]*+(?:(?:option|choice)\s[(\[]?)?"""
_CLOSING = r"""[)\]}"'\u201d\u2019*_]*+"""
#: Matches the phrase that introduces the final answer. The group `label` introduces it even if no choice
#: follows.
_DECLARATION = re.compile(
    r"(?P<label>\banswer[*_\"]*+ ?[:\uff1a]|<answer>)"
    r"|\b(?:answer|(?:correct|right|best) (?:option|choice|one)) (?:is|would be|must be)\b:?"
    r"|\b(?:(?:actually|wait),?(?: no,?)? it(?:['\u2019]s| is)|it should be)(?= \S+\Z)"
    r"|答案[是为:\uff1a]+",
    re.IGNORECASE,
)
_RETRACTION = re.compile(r"\s*(?:not|n?either|none|unknown|unclear|one of)\b", re.IGNORECASE)
_START = re.compile(_OPENING, re.IGNORECASE)
#: Matches the text after a standalone choice. It does not match if the word starts a phrase, as in `A cat`
#: and `no idea`.
_TERMINATOR = re.compile(
    rf"[)\]}}]|{_CLOSING}(?: ?(?:[.,:;!\n(<。\u2013\u2014]|- |\Z)| (?:because|since)\b)", re.IGNORECASE
)
_PRECEDING_CUE = re.compile(
    rf"(?:\A|\n|[.!:,(]|'s|\b(?:is|be|as|with|choose|pick|select|say|option|choice|so)\b){_OPENING}\Z",
    re.IGNORECASE,
)
_FOLLOWING_CUE = re.compile(rf"{_CLOSING} is (?:the )?(?:correct|right|best|answer)\b", re.IGNORECASE)
_PRECEDING_DENIAL = re.compile(
    r"(?:\b(?:not|never|cannot|except|if|whether|than|eliminate|rule out)|n['\u2019]t"
    r"|\b(?:wrong|incorrect) (?:answer|option|choice))\b[^.,;:!\n]*\Z",
    re.IGNORECASE,
)
_FOLLOWING_DENIAL = re.compile(
    rf"{_CLOSING}(?:\?|:? (?:is |would be )?(?:not (?:correct|right|the)|incorrect|wrong)\b"
    r"| is(?:n't| not)\b)",
    re.IGNORECASE,
)
_HEDGE_WORD = r"\b(?:or|maybe|perhaps|possibly|also|(?:could|might|may) be)\b"
_HEDGE = re.compile(rf"{_HEDGE_WORD}(?: the)?{_OPENING}\Z", re.IGNORECASE)
_LIST_GAP = re.compile(
    rf"(?:[\s,;/&|+.()\[\]{{}}\"'*$-]|\b(?:and|option|choice)\b|{_HEDGE_WORD})*+", re.IGNORECASE
)
_ITEM_END = re.compile(r"[ .)}]*(?:\n|\Z|[,;] )")
#: The text between the labels in `B) Paris, C) Bern`.
_OPTION_TEXT_GAP = re.compile(r"[).:] \w[^\n]*(?:\n|[,;] |and )\(?")
_LABEL_END = re.compile(r"[).:] ")
#: Matches the text after the initial of a genus. Only a list can tell `E. coli` from `E. increases`.
_SPECIES_NAME = re.compile(
    r"\. (?:[a-z]{3,}(?:ensis|iae|oides|formis|icum|ii)(?<!radii)|(?<=B\. )pertussis|coli|elegans|subtilis"
    r"|cereus|anthracis|burgdorferi|fragilis|abortus|diff(?:icile)?|albicans|auris|botulinum|perfringens"
    r"|tetani|jejuni|trachomatis|neoformans|parvum|melanogaster|rerio|faecalis|faecium|cloacae|histolytica"
    r"|lamblia|vaginalis|pylori|sapiens|erectus|habilis|influenzae|capsulatum|thaliana|niger|fumigatus"
    r"|flavus|aegypti|mellifera|tumefaciens|africanus|scapularis|sativa)\b"
)
#: Matches the text after a letter that starts a term or a name, as in `B cells` and `C. S. Lewis`.
#: Any other capitalized word is the text of the option, as in `B Paris`, unless it follows `A` or `I`.
_TERM_CONTINUATION = re.compile(
    r" (?!(?i:and|or|but|as|so|because|since|given|due|based|which|that|where|when|while|whereas|if"
    r"|(?:al)?though|is|was|seems|would|should|must|for|with|in|on|by|from|to|not|then|here|after|according"
    r"|considering|assuming|rather|instead|only|again|too|overall|explanation|the|this|it|i|therefore|thus"
    r"|hence|indeed|namely|meaning|using|at|of course)\b)(?:[a-z]|(?<![B-HJ-Z] )[A-Z]"
    r"|(?i:(?:cell|lymphocyte|vitamin|major|minor|sharp|flat|fib(?:er|re)|peptide|protein|ring|section|day"
    r"|complex|reactive|language|programming|block|orbital|wave|band|type|horizon|chain)s?\b))"
    r"| ?= ?[a-z]|\. [A-Z]\. [A-Z][a-z]"
)
_OPTION_NOUN = re.compile(r"\b(?:option|choice) \Z", re.IGNORECASE)
_MAX_ALTERNATIVE_DISTANCE = 500
_CONTEXT_LENGTH = 60
_WORDS_THAT_START_PHRASES = frozenset({"a", "i", "no"})


def find_choice(output: str, choices: tuple[str, ...]) -> str:
    """Return the member of `choices` that `output` declares, starts with, or mentions exclusively.

    Raises:
        NoAnswerError: `output` mentions no choice, or several without selecting one.
    """
    text = strip_markup(re.sub(r"\\boxed ?(?=\{)", "answer: ", output)).replace("\r\n", "\n").strip()
    mentions = [mention for mention in _compile_choices(choices).finditer(text) if _is_choice(mention)]
    selected = _find_selected_mention(text, mentions)
    if selected is None or _starts_term(selected, output):
        raise NoAnswerError(f"the answer does not select one choice; {format_text_end(output)}")
    choice = choices[_get_index(selected)]
    if alternative := _find_alternative(selected, mentions):
        both = " and ".join(map(format_search_value, (choice, choices[_get_index(alternative)])))
        raise NoAnswerError(f"the answer offers both {both}; {format_text_end(output)}")
    return choice


@lru_cache(maxsize=64)
def _compile_choices(choices: tuple[str, ...]) -> re.Pattern[str]:
    # The longest comes first, so that `not spam` is not read as `spam`.
    by_length = sorted(enumerate(choices), key=lambda item: -len(item[1]))
    groups = "|".join(f"(?P<choice{index}>{re.escape(strip_markup(choice))})" for index, choice in by_length)
    # Chinese, Japanese and Korean have no space between a word and a choice.
    word = r"[^\W_\u3000-\u9fff\uac00-\ud7af]"
    return re.compile(
        rf"(?<!{word})(?<!{word}['\u2019])(?<!{word}{{2}}-)(?<!\d\.)(?<!(?<!\w)-(?=\d))"
        rf"(?<!\be\.(?=g\.))(?<!\bi\.(?=e\.))(?:{groups})(?!\([a-z]\))"
        rf"(?!{word}|[+#]|['\u2019.]{word}|-{word}{{2}})",
        re.IGNORECASE,
    )


def _get_index(mention: re.Match[str]) -> int:
    return int(str(mention.lastgroup).removeprefix("choice"))


def _get_preceding_text(mention: re.Match[str]) -> str:
    return mention.string[max(mention.start() - _CONTEXT_LENGTH, 0) : mention.start()]


def _is_followed_by(mention: re.Match[str], pattern: re.Pattern[str]) -> bool:
    return bool(pattern.match(mention.string, mention.end()))


def _is_choice(mention: re.Match[str]) -> bool:
    """Return whether `mention` is a choice, and not an article, a pronoun or the initial of a genus."""
    if len(mention[0]) == 1 and _is_followed_by(mention, _SPECIES_NAME):
        return False
    if mention[0].lower() not in _WORDS_THAT_START_PHRASES:
        return True
    following_text = mention.string[mention.end() : mention.end() + 10]
    if mention[0] == "a" and re.match(r" \d", following_text):
        return False
    return not re.match(r" (?!(?:or|and|is|because|since)\b)[a-z]{2}", following_text)


def _starts_term(mention: re.Match[str], output: str) -> bool:
    """Return whether `mention` is a letter that starts a longer term, and so does not select a choice.

    A letter that alone is bold in `output`, as in `**B** increases`, is a label.
    """
    following_text = mention.string[mention.end() : mention.end() + 4]
    return (
        re.fullmatch("[A-Za-z]", mention[0]) is not None
        and _is_followed_by(mention, _TERM_CONTINUATION)
        and not _OPTION_NOUN.search(_get_preceding_text(mention))
        and f"**{mention[0]}**{following_text}" not in output
    )


def _find_mention_at(text: str, offset: int, mentions: dict[int, re.Match[str]]) -> re.Match[str] | None:
    opening = _START.match(text, offset)
    assert opening is not None
    # A choice such as `(A)` or `Option 1` starts inside the opening.
    return next(filter(None, map(mentions.get, range(offset, opening.end() + 1))), None)


def _find_selected_mention(text: str, mentions: list[re.Match[str]]) -> re.Match[str] | None:
    mentions_by_start = {mention.start(): mention for mention in mentions}
    for declaration in reversed(list(_DECLARATION.finditer(text))):
        mention = _find_mention_at(text, declaration.end(), mentions_by_start)
        if mention and not _is_denied(mention):
            return mention
        if declaration["label"] or _RETRACTION.match(text, declaration.end()):
            # Only the text after the last declaration can contain the answer.
            mentions = [mention for mention in mentions if mention.start() >= declaration.end()]
            break
    return _find_undeclared_mention(text, mentions)


def _find_undeclared_mention(text: str, mentions: list[re.Match[str]]) -> re.Match[str] | None:
    candidates = [mention for mention in mentions if _is_asserted(mention)]
    if len({_get_index(mention) for mention in mentions}) == 1:
        return None if any(map(_is_denied, mentions)) else next(iter(candidates), None)
    if len({_get_index(mention) for mention in candidates}) != 1:
        return None
    first = candidates[0]
    is_set_apart = not text[: first.start()].rpartition("\n")[2].strip("([{*_#> ") or _is_followed_by(
        first, _FOLLOWING_CUE
    )
    return first if is_set_apart else None


def _is_denied(mention: re.Match[str]) -> bool:
    return bool(_PRECEDING_DENIAL.search(_get_preceding_text(mention))) or _is_followed_by(
        mention, _FOLLOWING_DENIAL
    )


def _is_asserted(mention: re.Match[str]) -> bool:
    """Return whether `mention` has the form of an answer, unlike the letter in `vitamin C`."""
    has_cues = _PRECEDING_CUE.search(_get_preceding_text(mention)) and _is_followed_by(mention, _TERMINATOR)
    return bool(has_cues or _is_followed_by(mention, _FOLLOWING_CUE)) and not _is_denied(mention)


def _find_alternative(selected: re.Match[str], mentions: list[re.Match[str]]) -> re.Match[str] | None:
    """Return another choice that the answer gives as an alternative to `selected`."""
    for mention in mentions:
        if (
            _get_index(mention) != _get_index(selected)
            and abs(mention.start() - selected.start()) < _MAX_ALTERNATIVE_DISTANCE
            and _is_alternative(mention, selected)
            and not _is_denied(mention)
        ):
            return mention
    return None


def _is_alternative(mention: re.Match[str], selected: re.Match[str]) -> bool:
    first, second = sorted((mention, selected), key=re.Match.start)
    gap = first.string[first.end() : second.start()]
    if "\n" not in gap and _HEDGE.search(_DECLARATION.sub("", gap)):
        return True
    if first is mention:
        return False
    if _LIST_GAP.fullmatch(gap):
        # In `B. A is too small`, the next sentence discusses the other choice.
        return not re.search(r"[.\n]", gap) or _is_followed_by(mention, _ITEM_END)
    return bool(_OPTION_TEXT_GAP.fullmatch(gap)) and _is_followed_by(mention, _LABEL_END)
