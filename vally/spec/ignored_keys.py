"""Warnings for the keys that a section does not define and, as in Microsoft Vally, ignores."""

from collections.abc import Iterator

from msgspec import Struct

from vally.spec.diagnostics import KeyPath, Problem
from vally.spec.environment import Environment
from vally.spec.keys import RETIRED_CONSTRAINTS
from vally.spec.model import Constraints, Defaults, EvalSpec, GraderEntry, Scoring, Stimulus

#: The config keys of the `chat` executor, which this package cannot import.
CHAT_CONFIG_KEYS = frozenset(
    {"temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed", "stop", "max_tokens"}
    | {"provider", "system_prompt", "response_schema", "extra_body"}
)
#: In order of precedence, for a key that several sections define.
_SECTION_LOCATIONS: dict[type[Struct], str] = {
    Defaults: "in a spec's `defaults`",
    Scoring: "in a spec's `scoring`",
    Constraints: "in a stimulus's `constraints`",
    Stimulus: "directly in a stimulus",
    Environment: "in `agent_environment`",
    EvalSpec: "at the top level of a spec",
}


def check_ignored_keys(raw: object, converted: object, path: KeyPath = ()) -> Iterator[Problem]:
    """Yield a warning for each key of `raw` that has no field in the converted struct `converted`."""
    if isinstance(raw, list) and isinstance(converted, list):
        # The lengths differ if the conversion removed an invalid item, which has its own error.
        for index, item in enumerate(raw if len(raw) == len(converted) else ()):
            yield from check_ignored_keys(item, converted[index], (*path, index))
    elif isinstance(raw, dict) and isinstance(converted, dict):
        for key, item in raw.items():
            if isinstance(converted.get(key), Struct):
                yield from check_ignored_keys(item, converted[key], (*path, key))
    elif isinstance(raw, dict) and isinstance(converted, Struct):
        config, keys = converted.__struct_config__, converted.__struct_encode_fields__
        for key, item in raw.items():
            if key in keys:
                if isinstance(item, dict | list):
                    value = getattr(converted, converted.__struct_fields__[keys.index(key)])
                    yield from check_ignored_keys(item, value, (*path, key))
            elif not (
                config.forbid_unknown_fields
                or key == config.tag_field
                or (isinstance(converted, Constraints) and key in RETIRED_CONSTRAINTS)
            ):
                fix = _suggest_fix(
                    path, str(key), type(converted), [name for name in keys if name not in raw]
                )
                yield Problem((*path, key), f"this key is ignored. {fix}", "ignored-key", "warning")


def _suggest_fix(path: KeyPath, key: str, section: type[Struct], unused_keys: list[str]) -> str:
    from difflib import get_close_matches

    if close_matches := get_close_matches(key, unused_keys, n=1, cutoff=0.82):
        return f"Did you mean {close_matches[0]!r}?"
    if section is GraderEntry:
        if key == "weight":
            return "It belongs in `scoring.weights`, by the grader's type."
        if key == "rubric":
            return "It belongs directly in a stimulus."
        return "A grader's settings belong in its `config`."
    locations = []
    if section in _SECTION_LOCATIONS or path == ("defaults",):
        locations = [
            text for other, text in _SECTION_LOCATIONS.items() if key in other.__struct_encode_fields__
        ][:1]
        if key in CHAT_CONFIG_KEYS:
            locations.append("in a spec's `defaults.executor.config`, with the `chat` executor")
    if locations:
        return f"It belongs {', or '.join(locations)}."
    return f"Remove it. The keys here are {', '.join(section.__struct_encode_fields__)}."
