"""The grader of a skill's case, which checks each assertion against one variant's outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from vally.commands.skill.assertions import SkillAssertion
from vally.commands.skill.outputs import SkillOutputs
from vally.errors import GraderError
from vally.graders.base import Evidence, Grader, Submission, result
from vally.graders.excerpts import format_match_context
from vally.graders.masked_evidence import is_search_undecidable
from vally.graders.text_matchers import RegexMatcher, SubstringMatcher
from vally.judges.evidence import EvidenceBlock, Passage
from vally.judges.evidence_sources import build_task_block
from vally.judges.truncation import TRUNCATION_KEY
from vally.judges.verdicts import StructuredPrompt
from vally.records.results import GraderResult
from vally.workspaces.filesystem import run_tree_operation

_INSTRUCTIONS = """\
You check assertions about the outputs that an agent left for a task. Decide each one by itself.

An assertion passes only when the outputs prove it. It fails when it is false, cannot be checked, is only \
partly supported, or is likely but unproven. If the outputs are ambiguous, fail it and say what is unclear. \
Judge a binary file by its existence, size and format alone.

The evidence of a pass is the name of an output file, a quotation copied exactly from the outputs, or a \
measurement from their listing. An opinion is no evidence, and neither is the task or the expected output."""
_REPAIR_PROMPT = """\
An earlier reply skipped these, or passed them without evidence that is in the outputs. \
Mark each one. To pass one, quote a passage of the outputs exactly. If no passage can prove it, \
such as an absence or a binary file, quote the whole line of that file in the listing.

"""
_UNPROVEN_MESSAGE = (
    "Not counted, for lack of evidence: the judge passed it, but cited nothing specific in the outputs."
)


# The names and docstrings of these two classes enter the response schema, and so the judge cache key.
class Mark(Struct):  # noqa: D101
    criterion: Annotated[str, Meta(description="The assertion, copied exactly.")]
    quotes: Annotated[list[str], Meta(description="Short, exact passages of the outputs, if any bear on it.")]
    evidence: str
    checkable: Annotated[
        bool,
        Meta(description="False only if it is subjective, or if no outputs could ever settle it."),
    ]
    passed: bool


class Marks(Struct):  # noqa: D101
    assertions: list[Mark]

    def match_criteria(self, criteria: Sequence[str]) -> dict[str, Mark]:
        """Map `criteria` to the judge's verdicts by their text.

        If there is one verdict per criterion, a reworded criterion is matched by its index.
        """
        by_text = {" ".join(verdict.criterion.split()).casefold(): verdict for verdict in self.assertions}
        matches = {
            criterion: by_text[criterion.casefold()]
            for criterion in criteria
            if criterion.casefold() in by_text
        }
        if len(by_text) == len(self.assertions) == len(criteria):
            by_position = dict(zip(criteria, self.assertions, strict=True))
            if all(by_position[criterion] is verdict for criterion, verdict in matches.items()):
                return by_position
        return matches


class AssertionsGrader(Grader, frozen=True):
    """A grader whose result has one detail per assertion, in order."""

    waits: ClassVar[bool] = True
    kind: ClassVar[Literal["code", "llm"]] = "llm"

    #: The outputs directory. Its path identifies the variant, so the judge never receives it.
    outputs: str
    assertions: list[SkillAssertion]
    context: str = ""

    @property
    def _semantic_criteria(self) -> list[str]:
        return list(
            dict.fromkeys(
                assertion.criterion for assertion in self.assertions if assertion.type == "semantic_match"
            )
        )

    def reads(self) -> set[Evidence]:
        """Return no trajectory evidence, because the grader reads the outputs directory."""
        return set()

    def get_judge_models(self) -> list[str | None]:
        """Return the default judge model if any assertion is semantic."""
        return [None] if self._semantic_criteria else []

    async def grade(self, submission: Submission) -> GraderResult:
        """Grade each assertion against `outputs`, and score the fraction that pass."""
        directory = Path(self.outputs)
        outputs = await run_tree_operation([directory], SkillOutputs, directory)
        if outputs.is_response_missing and any(
            assertion.type != "semantic_match" for assertion in self.assertions
        ):
            raise GraderError(
                f"{self.outputs} has no response.txt, which text and pattern assertions require. "
                "Save the response under that name."
            )
        judge_results = await self._judge_criteria(submission, outputs)
        details = [
            replace(
                judge_results[assertion.criterion]
                if assertion.type == "semantic_match"
                else _check_static_assertion(assertion, outputs.response),
                name=assertion.display_text,
            )
            for assertion in self.assertions
        ]
        passed_count, total = sum(detail.passed for detail in details), len(details)
        return result(
            passed_count == total,
            f"{passed_count}/{total} assertions passed",
            score=passed_count / total,
            details=details,
        )

    async def _judge_criteria(self, submission: Submission, outputs: SkillOutputs) -> dict[str, GraderResult]:
        """Return the judge's result for each semantic assertion on `outputs`, by criterion.

        An assertion that the judge skips, or passes without evidence, is retried once.
        """
        results: dict[str, GraderResult] = {}
        pending = self._semantic_criteria
        for preface in ("", _REPAIR_PROMPT):
            if not pending:
                break
            assert submission.judge
            response = await submission.judge.request_verdict(
                self._build_prompt(submission, outputs, pending, preface)
            )
            for criterion, verdict in response.value.match_criteria(pending).items():
                verified_evidence = (
                    outputs.verify_evidence(verdict.evidence, verdict.quotes, response.evidence, criterion)
                    if verdict.passed
                    else None
                )
                is_unproven = verdict.passed and not verified_evidence
                evidence = (
                    f"{_UNPROVEN_MESSAGE} Its evidence: {verdict.evidence}"
                    if is_unproven
                    else verified_evidence or verdict.evidence
                )
                metadata = {
                    "checkable": verdict.checkable,
                    "unproven": is_unproven,
                    "model": response.stats.model,
                }
                if response.evidence.omitted_counts:
                    metadata[TRUNCATION_KEY] = response.evidence.omitted_counts
                results[criterion] = replace(
                    result(bool(verified_evidence), evidence, metadata=metadata), kind="llm"
                )
            pending = [
                criterion
                for criterion in pending
                if criterion not in results or (results[criterion].metadata or {})["unproven"]
            ]
        if skipped := [criterion for criterion in pending if criterion not in results]:
            raise GraderError(f"the judge skipped the assertion {skipped[0]!r}, also when it was asked again")
        return results

    def _build_prompt(
        self, submission: Submission, outputs: SkillOutputs, criteria: list[str], preface: str
    ) -> StructuredPrompt[Marks]:
        blocks = [*outputs.build_evidence(), build_task_block(submission.stimulus)]
        if self.context:
            blocks.append(
                EvidenceBlock("expected", "the expected output, as context only", [Passage(self.context)])
            )
        numbered_criteria = "\n".join(
            f"{number}. {criterion}" for number, criterion in enumerate(criteria, 1)
        )
        return StructuredPrompt(
            _INSTRUCTIONS,
            blocks,
            f"{preface}Give one entry for each assertion, in order.\nCriteria:\n{numbered_criteria}",
            Marks,
            # The case and the variant, which do not change if the skill directory moves.
            Path(self.outputs).parts[-3:-1],
            is_complete=lambda verdicts: len(verdicts.match_criteria(criteria)) == len(criteria),
        )


def _check_static_assertion(assertion: SkillAssertion, response: str) -> GraderResult:
    matcher = (
        RegexMatcher(assertion.value)
        if assertion.type == "matches_regex"
        else SubstringMatcher(assertion.value)
    )
    pattern = assertion.value if assertion.type == "matches_regex" else None
    if is_search_undecidable(matcher, pattern, [response]):
        raise GraderError(
            f"{assertion.display_text!r} cannot be checked, because a secret is masked in the response. "
            "Use a semantic assertion."
        )
    outcome = matcher.grade_text(response, "the response", negate=assertion.type == "not_contains")
    if outcome.passed and (start := matcher.find_match_offset(response)) >= 0:
        line_number = 1 + response.count("\n", 0, start)
        outcome.evidence += f", line {line_number}: {format_match_context(response, start)}"
    return outcome
