"""The `output-number` grader."""

from fractions import Fraction

import pytest

from tests.graders.trial_harness import TrialHarness, build_entry, get_verdict
from vally.graders.extraction import NoAnswerError
from vally.graders.numbers import find_final_number

NUMBERS = {
    "She has 3 bags, so 18.": "18",
    "9 * 2 = $<<9*2=18>>18\nA: 18": "18",
    "**$1,200.50**": "1200.5",
    "1 000 000": "1000000",
    "1\u202f500 €": "1500",
    "12,34,567 rupees": "1234567",
    "Rs500": "500",
    "US$500": "500",
    "about .5": "0.5",
    "so...5": "5",
    "It is -5": "-5",
    "\u22125": "-5",
    "-$5": "-5",
    "$-5": "-5",
    "$-5$": "-5",
    "x = - 5": "-5",
    "negative 5": "-5",
    "-**5**": "-5",
    "3 items:\n- 5": "5",
    "3 items:\n- $5": "5",
    "Total - $5": "5",
    "Answer - 5": "5",
    "an under-18 team": "18",
    "a 5-day trip": "5",
    "Day 3: 18": "18",
    "On day 3, 18 remain": "18",
    "3/4": "3/4",
    "-2 1/2": "-5/2",
    "2½": "5/2",
    "25%": "25",
    "60 km/h": "60",
    "$15/hour": "15",
    "1e3": "1000",
    "2.5E-2": "0.025",
    "1.5 \u00d7 10³": "1500",
    "1.5 million": "1500000",
    "$18k": "18000",
    "18 hundred": "1800",
    "<b>18</b>": "18",
    "She has 18 more than Tom": "18",
    "18kg": "18",
    "5m": "5",
    "18 m²": "18",
    "18 kg of CO2": "18",
    "答案是18。": "18",
    "1/2 or 0.5": "0.5",
    "120 minutes or 2 hours": "2",
    "75 cents or $0.75": "0.75",
    "50% or 0.5": "0.5",
    "They add up to 18": "18",
    "The total comes up to $18.": "18",
    "The function attains a maximum of 18.": "18",
    "As shown above 18 is the answer": "18",
    "There are 5!=120 ways": "120",
    "18 (or eighteen)": "18",
    r"\boxed{4} or four": "4",
    r"\boxed{120 \text{ minutes}} or 2 hours": "120",
    "She has left over $18": "18",
    "It is not 17 but 18": "18",
    "She needs at least 17.5, so 18": "18",
    "18 at most schools": "18",
    "> 18": "18",
    "9 * 2 -> 18": "18",
    "Answer: <18>": "18",
    r"She needs at least \boxed{18}": "18",
    r"\boxed{120} minutes or 2 hours": "120",
    r"\boxed{1/3} or 0.33": "1/3",
    "It rose from 10 to 18": "18",
    r"\boxed{1{,}000}": "1000",
    r"$\boxed{\$1,\!000}$ in 7 days": "1000",
    r"\boxed{1\,000}": "1000",
    r"\boxed{-\dfrac{3}{4}}": "-3/4",
    r"\boxed{2\frac12}": "5/2",
    r"\boxed{18 \text{ cm}^2}": "18",
    r"\boxed{90^\circ}": "90",
    r"\boxed{9 \times 2 = 18}": "18",
    r"\(1.5 \times 10^{-3}\)": "0.0015",
    r"\boxed{17}. Correction: \boxed{\textbf{18}}": "18",
}
NOT_NUMBERS = [
    "",
    "eighteen",
    "1,2",
    "1,0000",
    "0,500",
    "1.2.3",
    "1/0",
    "1/2/2020",
    "3:45",
    "10-20",
    "$10-$20",
    "$10 - $20",
    "10 \u2013 20",
    "10 -20",
    "10 to 20",
    "between 10 and 20",
    "17 or 18",
    "17 or\n18",
    "x > 18",
    "The answer is less than 18",
    "at least 18",
    "At most **$18**",
    "She has more than 18 eggs.",
    "no fewer than about 18",
    "over 18",
    "It takes up to 18 days",
    "Answer: >18",
    "<= 18",
    "18+",
    "18 or more",
    "18 eggs or fewer",
    "18, at least.",
    r"\boxed{\text{at least } 18}",
    "Not 18",
    "It isn\u2019t exactly 18",
    "It cannot be equal to 18",
    "I don't think the answer is 18",
    "neither 17 nor 18",
    "18 is incorrect",
    r"It is not \boxed{18}",
    "18 or 19",
    "18 or nineteen",
    "x != 18",
    "17 eggs or 18 if one hatches",
    r"\boxed{18 \text{ eggs}} or 19 eggs",
    r"\boxed{18 \text{ eggs}} or 19",
    "seventeen or 18",
    "17 eggs or 18.",
    "17, maybe 18",
    r"$\boxed{18}$ or 19",
    r"\boxed{18} or more",
    "18 and a half",
    "3 hundred thousand",
    r"\boxed{18x}",
    "17 (or maybe 18)",
    "17 eggs or 18 eggs",
    "x = 3 or x = 4",
    "16, 17, 18",
    "16 17 18",
    "17, not 18",
    "16 + 2",
    "9 x 2",
    "2^3",
    "2**3",
    "3²",
    "2π",
    "x-5",
    "1e999999999",
    "9" * 5000,
    r"\sqrt{2}",
    r"\frac{\pi}{2}",
    r"\frac{2}{x}",
    r"\boxed{3, 4}",
    r"$\boxed{3}$ or $\boxed{4}$",
    r"18, so \boxed{\text{none}}",
]


def grade_output(output, **config):
    return TrialHarness(build_entry("output-number", **config)).get_result(output=output)


@pytest.mark.parametrize(("output", "expected"), NUMBERS.items())
def test_final_number_is_parsed(output, expected):
    assert find_final_number(output).value == Fraction(expected)


@pytest.mark.parametrize("output", NOT_NUMBERS, ids=lambda output: output[:30])
def test_output_without_single_final_number_has_no_answer(output):
    with pytest.raises(NoAnswerError):
        find_final_number(output)


@pytest.mark.parametrize(
    ("output", "config", "verdict"),
    [
        ("1200", {"expected": " 1,200\n"}, "pass"),
        ("$1,200.00", {"expected": 1200}, "pass"),
        ("0.1", {"expected": 0.1}, "pass"),
        ("0.0000001", {"expected": 1e-7}, "pass"),
        ("0", {"expected": 0}, "pass"),
        ("25", {"expected": "25%"}, "pass"),
        ("0.75", {"expected": r"\frac{3}{4}"}, "pass"),
        ("180", {"expected": 18}, "fail"),
        ("-18", {"expected": 18}, "fail"),
        ("50%", {"expected": 0.5}, "fail"),
        ("9007199254740993", {"expected": 9007199254740992}, "fail"),
        ("no idea", {"expected": 0}, "fail"),
        ("1.1", {"expected": 1, "tolerance": 0.1}, "pass"),
        ("1.11", {"expected": 1, "tolerance": 0.1}, "fail"),
        ("-101", {"expected": -100, "relative_tolerance": 0.01}, "pass"),
        ("-102", {"expected": -100, "relative_tolerance": 0.01}, "fail"),
        ("1.234,5 €", {"expected": 1234.5, "decimal_separator": ","}, "pass"),
        ("3,5", {"expected": "3,5", "decimal_separator": ","}, "pass"),
        ("3,5", {"expected": "3.5", "decimal_separator": ","}, "pass"),
        ("1,000", {"expected": 1000, "decimal_separator": ","}, "fail"),
        ("A: 18 in 7 days", {"expected": 18, "extract": {"pattern": r"A: (\S+)"}}, "pass"),
        (
            '{"n": 1.234}',
            {"expected": 1.234, "decimal_separator": ",", "extract": {"json_path": "n"}},
            "pass",
        ),
        ('{"n": true}', {"expected": 1, "extract": {"json_path": "n"}}, "fail"),
        ('{"n": [1, 2]}', {"expected": 2, "extract": {"json_path": "n"}}, "fail"),
        ("1", {"expected": "1.000", "decimal_separator": ","}, "error"),
        ("2", {"expected": "1,2"}, "error"),
        ("18", {"expected": "3 * 6 = 18"}, "error"),
        ("0", {"expected": ""}, "error"),
        ("1", {"expected": True}, "error"),
        ("1", {"expected": float("nan")}, "error"),
        ("1", {"expected": 2, "tolerance": float("inf")}, "error"),
        (None, {"expected": 1}, "error"),
    ],
)
def test_output_number_returns_expected_verdict(output, config, verdict):
    assert get_verdict(grade_output(output, **config)) == verdict


def test_result_includes_extracted_number():
    result = grade_output("First 3, then $1,250.", expected=1200, tolerance=0.5)

    assert result.name == "output-number 1200"
    assert result.evidence == "extracted '$1,250'; expected 1200 ± 0.5"
    assert result.metadata == {"expected": "1200", "extracted": "$1,250"}


def test_result_without_an_answer_has_the_expected_number():
    assert grade_output("I do not know.", expected=1200).metadata == {"expected": "1200"}


@pytest.mark.parametrize(
    ("output", "extract", "verdict"),
    [
        ("First, 9 * 2 = 18. Next, we", None, "fail"),
        (r"\boxed{18", None, "fail"),
        (r"\boxed{18} because", None, "pass"),
        ("A: 18,", {"pattern": r"A: (\d+)"}, "fail"),
        ("A: 18, because", {"pattern": r"A: (\d+)"}, "pass"),
    ],
)
def test_truncated_reply_requires_complete_answer(output, extract, verdict):
    harness = TrialHarness(build_entry("output-number", expected=18, extract=extract))

    assert get_verdict(harness.get_result(output=output, endReason="token_limit")) == verdict
