"""The prompts that a judge receives, and its responses and errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from transports.errors import FailureKind
from transports.models.messages import ModelImage, ModelUsage
from vally.errors import GraderError
from vally.judges.evidence import EvidenceBlock, RenderedEvidence
from vally.judges.truncation import TRUNCATION_KEY


@dataclass(frozen=True, slots=True)
class JudgeModel:
    """A judge's model and reasoning effort. The field names are part of a panel's cache keys."""

    model: str
    effort: str | None = None


@dataclass(frozen=True, slots=True)
class StructuredPrompt[T]:
    """A prompt whose reply must match `response_type`."""

    #: The judge's role and rules. The rules for evidence and for the reply format are appended.
    instructions: str
    #: The evidence blocks. Any text that an agent could have written must be in this field only.
    evidence: Sequence[EvidenceBlock]
    #: The text that specifies the judgment, such as the criteria. It precedes the evidence, so that a
    #: provider can cache it.
    criteria_text: str
    #: A Struct for the reply. A `ValueError` from its `__post_init__` causes a repair prompt.
    response_type: type[T]
    #: A JSON value that distinguishes the cache keys of otherwise equal requests, such as a trajectory's id.
    identity: object
    tool_name: str = "submit_grade"
    images: Sequence[ModelImage] = ()
    #: Returns whether a valid reply is also complete. An incomplete reply is returned, but never cached.
    is_complete: Callable[[T], bool] = lambda _: True
    #: Text that precedes `criteria_text`, and is cached even if the criteria differ between requests.
    preamble: str = ""


@dataclass(frozen=True, slots=True)
class CustomPrompt[T]:
    """A user-defined prompt, whose reply has no fixed schema."""

    system: str
    #: Sent as one JSON object, so that no text in it can be mistaken for another field.
    message: dict[str, Any]
    #: Converts a JSON object of the reply, or raises `ValueError` if it is not a verdict.
    convert_verdict: Callable[[dict[str, Any]], T]
    identity: object
    images: Sequence[ModelImage] = ()
    temperature: float | None = None


@dataclass(slots=True)
class JudgeCallStats:
    """The usage, latency and repair attempts of one judge call in this run."""

    model: str
    usage: ModelUsage = field(default_factory=ModelUsage)
    latency_ms: int = 0
    is_cached: bool = False
    #: The validation error of each rejected reply.
    rejection_reasons: list[str] = field(default_factory=list)
    repair_count: int = 0


@dataclass(frozen=True, slots=True)
class JudgeResponse[T]:
    """A valid verdict, with the evidence and the statistics of its call."""

    value: T
    #: The evidence that the judge received, for quote lookup and truncation counts.
    evidence: RenderedEvidence
    stats: JudgeCallStats

    def build_metadata(self) -> dict[str, Any]:
        """Return the metadata of the call for a grader result."""
        return _build_call_metadata(self.stats, self.evidence)


class JudgeError(GraderError):
    """A judge gave no verdict.

    `reason` is `request` if the request failed, and `refusal`, `cut-short` or `invalid` for an unusable
    reply.
    """

    def __init__(
        self,
        message: str,
        reason: str,
        kind: FailureKind,
        attempts: int,
        stats: JudgeCallStats,
        evidence: RenderedEvidence,
    ) -> None:
        super().__init__(f"LLM judge failed: {message}")
        self.message = message
        # Microsoft Vally's `errorClass` has no value for a setup failure.
        kind = "other" if kind == "setup" else kind
        self.failure = {
            "errorClass": kind,
            "retryable": kind != "other",
            "attempts": attempts,
            "message": message,
            "reason": reason,
        }
        self._metadata = _build_call_metadata(stats, evidence)

    def build_metadata(self) -> dict[str, Any]:
        """Return the metadata of the call and of its failure for a grader result."""
        return self._metadata | {"error": self.message, "failure": self.failure}


def _build_call_metadata(stats: JudgeCallStats, evidence: RenderedEvidence) -> dict[str, Any]:
    usage = stats.usage
    optional_fields = {
        "cached": stats.is_cached,
        TRUNCATION_KEY: evidence.omitted_counts,
        "rejected_replies": stats.rejection_reasons,
    }
    cache_counts = {"cacheReadTokens": usage.cache_read_tokens, "cacheWriteTokens": usage.cache_write_tokens}
    return {
        "model": stats.model,
        "token_usage": {
            "inputTokens": usage.input_tokens,
            "outputTokens": usage.output_tokens,
            **{key: count for key, count in cache_counts.items() if count},
            "model": stats.model,
        },
        "latency_ms": stats.latency_ms,
        "reminders_used": stats.repair_count,
        **{key: value for key, value in optional_fields.items() if value},
    }
