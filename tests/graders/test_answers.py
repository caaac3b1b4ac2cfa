"""The `output-equals`, `output-choice` and `output-json` graders, and their `extract` setting."""

import pytest

from tests.graders.trial_harness import TrialHarness, build_entry, get_verdict
from vally.graders.choices import find_choice
from vally.graders.extraction import Extract, NoAnswerError

LETTERS = tuple("ABCDEFGHIJ")
TWO_BLOCKS = "```sh\npip install x\n```\n1. Code:\n   ```Py\n   a = 1\n   ```\n```python\nb = 2\n```"


def grade_output(grader_type, output, **config):
    return TrialHarness(build_entry(grader_type, **config)).get_result(output=output)


@pytest.mark.parametrize(
    ("output", "settings", "answer"),
    [
        ("A: 1\nA: 2", {"pattern": "A: (.*)"}, "2"),
        ("A: 1\nA: 2", {"pattern": "A: (.*)", "occurrence": "first"}, "1"),
        ("one\ntwo\n", {"pattern": ".*"}, "two"),
        ("b=2", {"pattern": r"a=(\d)|b=(\d)"}, "2"),
        ("🎉 yes", {"pattern": "yes"}, "yes"),
        (TWO_BLOCKS, {"code_block": True}, "pip install x\n"),
        (TWO_BLOCKS, {"code_block": "python"}, "a = 1\n"),
        (TWO_BLOCKS, {"code_block": "python", "occurrence": "last"}, "b = 2\n"),
        ("<answer>\r\n```\r\n    a\r\n```\r\n</answer>", {"code_block": "python"}, "    a\n"),
        ("````md\n```\n````", {"code_block": True}, "```\n"),
        ("    return 1\n", {"code_block": "python"}, "    return 1\n"),
        ('```json\n{"a": [false]}\n```', {"code_block": "json", "json_path": "a[0]"}, False),
        ('{"a": null}', {"json_path": "a"}, None),
    ],
)
def test_extract_option_selects_answer(output, settings, answer):
    assert Extract(**settings).select_answer(output) == answer


@pytest.mark.parametrize(
    ("output", "config", "verdict"),
    [
        (" Paris\n", {"expected": "Paris"}, "pass"),
        ("Paris or Rome", {"expected": "Paris"}, "fail"),
        ("paris", {"expected": "Paris"}, "fail"),
        ("STRASSE", {"expected": "Straße", "case_sensitive": False}, "pass"),
        ("cafe\u0301\r\nbar", {"expected": "café\nbar"}, "pass"),
        ("NYC", {"expected": ["New York", "NYC"]}, "pass"),
        ('{"a": 18}', {"expected": "18", "extract": {"json_path": "a"}}, "pass"),
        ("x", {"expected": "x", "extract": {"pattern": "A: (.*)"}}, "fail"),
        ("```sh\nx\n```", {"expected": "x", "extract": {"code_block": "python"}}, "fail"),
        ("x", {"expected": "x", "extract": {"json_path": "a"}}, "fail"),
        ('{"a": 1}', {"expected": "1", "extract": {"json_path": "length(a)"}}, "fail"),
        ("", {"expected": " "}, "error"),
        ("", {"expected": []}, "error"),
        ("x", {"expected": "x", "extract": {"pattern": "("}}, "error"),
        ("x", {"expected": "x", "extract": {"json_path": "$.a"}}, "error"),
        ("x", {"expected": "x", "extract": {"json_path": "size(a)"}}, "error"),
        ("x", {"expected": "x", "extract": {"json_path": "length(a, b)"}}, "error"),
        ("x", {"expected": "x", "extract": {"regex": "x"}}, "error"),
    ],
)
def test_output_equals_returns_expected_verdict(output, config, verdict):
    assert get_verdict(grade_output("output-equals", output, **config)) == verdict


@pytest.mark.parametrize(
    "output",
    [
        "B",
        "b.",
        "(B)",
        "**B**",
        "B) Vitamin C",
        "B. Both A and C",
        "B\n\nA is too small, and C is too large.",
        "A is too small.\n\nB",
        "ANSWER: B",
        "**Answer:** (b) Paris",
        '{"answer": "B"}',
        "<answer>B</answer>",
        "A cat is a mammal, so I think the answer is B because C is wrong.",
        "The answer is B, not C.",
        "The answer is B. A is too small.",
        "The answer is A. Wait, no. Final answer:\nB",
        "Answer: B. This answer is supported by the text.",
        "Answer: B\n\nA. Rome is in Italy.\nC. Bern is in Switzerland.",
        "A. Rome\nB. Paris\nC. Bern\n\nThe correct option is B.",
        "If you look at a map, the answer is B.",
        "I'd go with B.",
        "Answer: B. increases",
        "Answer: B. E. coli",
        "Answer: B, E. coli",
        "Answer: B. J. K. Rowling",
        "The answer is B as it is the largest.",
        "The answer is option B Paris.",
        "The answer is B Paris",
        "Answer: B Confidence: high",
        "Answer: **B** increases",
        "The answer is B using Bayes' rule.",
        "Answer: A\nActually no, it's B.",
        "The answer is A. Wait, that's wrong. It should be B.",
        "Answer: B. Actually, it is C that is too large.",
        "A common answer is C, but the right one is B.",
        "Option B is correct, and A is not.",
        r"So $\boxed{\text{B}}$",
        "答案是B。",
    ],
)
def test_unambiguous_choice_is_extracted(output):
    assert find_choice(output, LETTERS) == "B"


@pytest.mark.parametrize(
    "output",
    [
        "",
        "A cat. I don't know.",
        "Take vitamin B.",
        "The wrong answer is B",
        "Answer: a 5% rise",
        "Answer: e.g. Paris",
        "Answer: f(x)",
        "Answer: E. coli",
        "*C. elegans*",
        "It is B. thuringiensis.",
        "Answer: C. S. Lewis",
        "The answer is B cells.",
        "Answer: **B cells**",
        "Answer: B Lymphocytes",
        "Answer: C Major",
        "Answer: A Tale of Two Cities",
        "Answer: E = mc^2",
        "B or C",
        "A or B",
        "A B C D",
        "A, B, C, D",
        "A\nB\nC\nD",
        "B/C",
        "Which city?\nA. Rome\nB. Paris",
        "Answer: B, C",
        "Answer: B and C",
        "Answer: B\nC",
        "Answer: (B) or (C)",
        "Answer: B) Paris or C) Bern",
        "Answer: B) Paris, C) Bern",
        "Answer:\nB. Paris\nC. Bern",
        "The answer is B, but it could be C.",
        "The answer is B. Or maybe C.",
        "The answer is B or the answer is C.",
        "The answer is either B or C.",
        "The answer is not B.",
        "I don't think the answer is B.",
        "B is incorrect.",
        "Is it B?",
        "Answer: B. Final answer: none of these",
        "Answer: a bit unclear",
        r"\boxed{B, C}",
        r"$\boxed{B}$ or $\boxed{C}$",
    ],
)
def test_missing_or_ambiguous_choice_is_not_extracted(output):
    with pytest.raises(NoAnswerError):
        find_choice(output, LETTERS)


@pytest.mark.parametrize(
    ("output", "expected", "choices", "verdict"),
    [
        ("A", " a ", None, "pass"),
        ("A", "B", None, "fail"),
        ("The sentiment is Positive.", "positive", ["positive", "negative"], "pass"),
        ("It is not positive.", "positive", ["positive", "negative"], "fail"),
        ("positive and negative", "positive", ["positive", "negative"], "fail"),
        ("Not spam.", "spam", ["spam", "not spam"], "fail"),
        ("Not spam.", "not spam", ["spam", "not spam"], "pass"),
        ("non-toxic", "toxic", ["toxic", "safe"], "fail"),
        ("No, there is no such rule.", "no", ["yes", "no"], "pass"),
        ("No, it is not. I would not say no lightly.", "no", ["yes", "no"], "pass"),
        ("Yes, with no doubt.", "yes", ["yes", "no"], "pass"),
        ("I have no idea.", "no", ["yes", "no"], "fail"),
        ("Yes and no.", "yes", ["yes", "no"], "fail"),
        ("C++", "C", ["C", "C++"], "fail"),
        ("(B)", "(B)", ["(A)", "(B)"], "pass"),
        ("Answer: 1.5", "1", ["1", "2"], "fail"),
        ("Answer: -1", "1", ["1", "2"], "fail"),
        ("K", "K", None, "error"),
        ("a", "a", ["a", "A"], "error"),
    ],
)
def test_output_choice_returns_expected_verdict(output, expected, choices, verdict):
    assert get_verdict(grade_output("output-choice", output, expected=expected, choices=choices)) == verdict


@pytest.mark.parametrize(
    ("output", "config", "verdict"),
    [
        ("[]", {}, "pass"),
        ("NaN", {}, "fail"),
        ('{"a": 1} {"a": 2}', {}, "fail"),
        ("[" * 200 + "]" * 200, {}, "fail"),
        ('{"a": {"b": [2.0]}}', {"expected": {"a.b[0]": 2, "length(a.b)": 1}}, "pass"),
        ('{"a": true}', {"expected": {"a": 1}}, "fail"),
        ('{"a": [{"b": 0}]}', {"expected": {"a": [{"b": False}]}}, "fail"),
        ('{"a": "7"}', {"expected": {"a": 7}}, "fail"),
        ('{"a": null}', {"expected": {"a": None}}, "pass"),
        ("{}", {"expected": {"a": None}}, "fail"),
        ('{"b": 2, "a": 1}', {"expected": {"@": {"a": 1, "b": 2}}}, "pass"),
        ('{"b": 2, "a": 1}', {"expected": {"@": {"a": 1}}}, "fail"),
        ('{"a": "1"}', {"schema": {"type": "integer"}, "extract": {"json_path": "a"}}, "fail"),
        ("true", {"schema": {"type": "integer"}}, "fail"),
        ("true", {"schema": {"enum": [1]}}, "fail"),
        ('"1\\n"', {"schema": {"pattern": r"^\d$"}}, "fail"),
        ('"2024-13-01"', {"schema": {"format": "date"}}, "fail"),
        ("1", {"schema": {"$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}}, "pass"),
        ("1", {"schema": {"$ref": "#"}}, "error"),
        ("1", {"schema": {"properties": {"a": {"$ref": "other.json"}}}}, "error"),
        ("1", {"schema": {"type": "int"}}, "error"),
        ("1", {"schema": {"pattern": "("}}, "error"),
        ("1", {"schema": {"name": "string"}}, "error"),
        ("1", {"expected": {}}, "error"),
        ("1", {"expected": {"first name": 1}}, "error"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_output_json_returns_expected_verdict(output, config, verdict):
    assert get_verdict(grade_output("output-json", output, **config)) == verdict


def test_output_json_score_is_fraction_of_passing_checks():
    result = grade_output("output-json", '{"a": 1, "b": true}', expected={"a": 1, "b": 1})

    assert result.score == 0.5
    assert result.evidence == 'extracted {"a":1,"b":true}; b is true, not 1'


def test_fenced_json_fails_and_evidence_suggests_code_block_option():
    result = grade_output("output-json", "```json\n{}\n```")

    assert get_verdict(result) == "fail"
    assert "code_block: json" in result.evidence
