"""Rendering of a judge's evidence (masked, truncated to a budget and delimited), and quote lookup in it."""

from collections.abc import Container, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vally.judges.quotes import QuotableText
from vally.support.ids import compute_digest
from vally.support.secrets import Secrets
from vally.support.text import to_single_line, truncate_text

#: The limit on the evidence of one request, unless the provider sets `maxPromptTokens`.
DEFAULT_BUDGET_CHARACTERS = 300_000
# The size of a passage beyond its heading and text: the delimiter token, newlines and a truncation notice.
_PASSAGE_OVERHEAD_CHARACTERS = 64
# A passage is not truncated below this length. Other passages are omitted entirely instead.
_MIN_PASSAGE_CHARACTERS = 200
_MAX_QUOTE_CHARACTERS = 2000
# Each priority leaves up to a tenth of its budget to the lower priorities.
_RESERVE_DIVISOR = 10


class PassagePriority(IntEnum):
    """The order in which passages receive the budget. Passages of equal priority share the budget."""

    HIGH = 0
    #: Files that the agent did not change.
    NORMAL = 1
    #: Generated files.
    LOW = 2
    #: Files in generated directories, if their changes are many or unknown.
    LOWEST = 3


class Passage(Struct, frozen=True):
    """One unit of evidence, such as a file or a field of an event."""

    text: str
    heading: str = ""
    #: The location in the source, such as `{"event": 3, "field": "data.result"}` or `{"path": "a.py"}`.
    location: dict[str, Any] = {}
    priority: PassagePriority = PassagePriority.HIGH


class EvidenceBlock(Struct, frozen=True):
    """One block of evidence. `source` and `description` never contain text from an agent."""

    source: str
    description: str
    passages: Sequence[Passage]
    #: The size of the text that belongs to this evidence but is in none of `passages`; `None` if unknown.
    omitted_size: int | None = 0


class _RenderedPassage(Struct):
    source: str
    passage: Passage
    #: The offset and text of each segment that the judge receives: two if the middle was truncated.
    segments: list[tuple[int, str]]


class RenderedEvidence:
    """The rendered evidence blocks of one request. The same blocks always produce the same `text`."""

    def __init__(
        self, blocks: Sequence[EvidenceBlock], secrets: Secrets, budget: int = DEFAULT_BUDGET_CHARACTERS
    ) -> None:
        masked_groups = _mask_passages(blocks, secrets)
        # A hash of all the text cannot be part of that text, so no agent can forge a tag or a heading.
        self.delimiter_token = compute_digest(
            [(passage.heading, passage.text) for group in masked_groups for passage in group]
        )[:16]
        #: The number of omitted characters, by source. 0 means that the number is unknown.
        self.omitted_counts: dict[str, int] = {}
        self._rendered_passages: list[_RenderedPassage] = []
        block_lines: list[list[str]] = [[] for _ in blocks]
        for priority in sorted({passage.priority for group in masked_groups for passage in group}):
            groups = [
                [passage for passage in group if passage.priority == priority] for group in masked_groups
            ]
            sizes = [sum(map(_compute_passage_size, group)) for group in groups]
            lower_size = sum(
                _compute_passage_size(passage)
                for group in masked_groups
                for passage in group
                if passage.priority > priority
            )
            size_cap = _compute_size_cap(sizes, max(budget - min(lower_size, budget // _RESERVE_DIVISOR), 0))
            budget -= sum(min(size, size_cap) for size in sizes)
            for lines, block, group in zip(block_lines, blocks, groups, strict=True):
                lines += self._render_passages(block.source, group, size_cap)
        self.text = "\n\n".join(map(self._render_block, blocks, block_lines, strict=True))

    def locate_quotes(
        self, quotes: Iterable[str], sources: Container[str] | None = None
    ) -> list[dict[str, Any]]:
        """Return a dict for each of `quotes` with its `text`, `found` flag and source location.

        Offsets are in code points. A quote that is not found has no location. If `sources` is given,
        only those blocks are searched.
        """
        return [
            {
                "text": truncate_text(quote, _MAX_QUOTE_CHARACTERS),
                "found": location is not None,
                **(location or {}),
            }
            for quote in filter(None, map(str.strip, quotes))
            for location in [self._locate_quote(quote, sources)]
        ]

    @cached_property
    def _quotable_segments(self) -> list[tuple[_RenderedPassage, int, QuotableText]]:
        return [
            (rendered, offset, QuotableText(text))
            for rendered in self._rendered_passages
            for offset, text in rendered.segments
        ]

    def _locate_quote(self, quote: str, sources: Container[str] | None) -> dict[str, Any] | None:
        for find_span in (QuotableText.find_exact, QuotableText.find_normalized):
            for rendered, offset, text in self._quotable_segments:
                if (sources is None or rendered.source in sources) and (span := find_span(text, quote)):
                    return _build_location(rendered, offset + span[0], offset + span[1])
        return None

    def _render_block(self, block: EvidenceBlock, lines: list[str]) -> str:
        tag = f"evidence-{self.delimiter_token}"
        if block.omitted_size is None:
            self.omitted_counts.setdefault(block.source, 0)
        elif block.omitted_size:
            lines.append(self._record_truncation(block.source, block.omitted_size))
        body = "\n".join(lines)
        return f'<{tag} source="{block.source}" about="{block.description}">\n{body}\n</{tag}>'

    def _render_passages(self, source: str, passages: list[Passage], budget: int) -> Iterator[str]:
        head, middle, tail = _split_passages(passages, budget)
        retained = head + tail
        text_budget = budget - sum(_compute_passage_size(passage) - len(passage.text) for passage in retained)
        max_length = max(
            _compute_size_cap([len(passage.text) for passage in retained], text_budget),
            _MIN_PASSAGE_CHARACTERS,
        )
        for passage in head:
            yield from self._render_passage(source, passage, max_length)
        if middle:
            yield self._record_truncation(
                source, sum(len(passage.heading) + len(passage.text) for passage in middle)
            )
        for passage in tail:
            yield from self._render_passage(source, passage, max_length)

    def _render_passage(self, source: str, passage: Passage, max_length: int) -> Iterator[str]:
        text, half = passage.text, max_length // 2
        if passage.heading:
            yield f"[{self.delimiter_token} {passage.heading}]"
        if len(text) <= max_length:
            self._rendered_passages.append(_RenderedPassage(source, passage, [(0, text)]))
            yield text
        else:
            self._rendered_passages.append(
                _RenderedPassage(source, passage, [(0, text[:half]), (len(text) - half, text[-half:])])
            )
            yield from (text[:half], self._record_truncation(source, len(text) - 2 * half), text[-half:])

    def _record_truncation(self, source: str, character_count: int) -> str:
        self.omitted_counts[source] = self.omitted_counts.get(source, 0) + character_count
        return f"[{self.delimiter_token} cut: {character_count} characters not shown]"


def _mask_passages(blocks: Sequence[EvidenceBlock], secrets: Secrets) -> list[list[Passage]]:
    """Return the passages of each of `blocks`, with secrets masked and each heading on one line."""
    texts = [text for block in blocks for item in block.passages for text in (item.heading, item.text)]
    # One search of all the text costs less than a search of each passage.
    mask = secrets.mask if secrets.has_secret_in("\n".join(texts).encode(errors="replace")) else str
    return [
        [
            replace(passage, text=mask(passage.text), heading=to_single_line(mask(passage.heading), 300))
            for passage in block.passages
        ]
        for block in blocks
    ]


def _compute_passage_size(passage: Passage) -> int:
    return len(passage.text) + len(passage.heading) + _PASSAGE_OVERHEAD_CHARACTERS


def _build_location(rendered: _RenderedPassage, start: int, end: int) -> dict[str, Any]:
    return {"source": rendered.source, **rendered.passage.location, "start": start, "end": end}


def _compute_size_cap(sizes: list[int], budget: int) -> int:
    """Return the largest cap for which the capped `sizes` sum to at most `budget`."""
    remaining = budget
    for index, size in enumerate(sorted(sizes)):
        if size > (size_cap := remaining // (len(sizes) - index)):
            return size_cap
        remaining -= size
    return budget


def _split_passages(
    passages: list[Passage], budget: int
) -> tuple[list[Passage], list[Passage], list[Passage]]:
    """Split `passages` into the head and tail that fit `budget` at minimum length, and the omitted middle."""
    head_end, tail_start = 0, len(passages)
    while head_end < tail_start:
        is_head_next = head_end <= len(passages) - tail_start
        passage = passages[head_end if is_head_next else tail_start - 1]
        budget -= _compute_passage_size(passage) - max(len(passage.text) - _MIN_PASSAGE_CHARACTERS, 0)
        if budget < 0 and head_end:
            break
        head_end, tail_start = (head_end + 1, tail_start) if is_head_next else (head_end, tail_start - 1)
    return passages[:head_end], passages[head_end:tail_start], passages[tail_start:]
