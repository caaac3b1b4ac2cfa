"""A field mapping that applies to no record gets a warning."""

import pytest

import vally
from tests.engine.specs import DONE_GRADER, build_trial_record

ROW = {"input": "Say done.", "output": "done"}


@pytest.mark.parametrize(
    ("records", "fields", "expected"),
    [
        ([ROW, ROW | {"team": "blue"}], {"tags": ["team", "taem"]}, ["tags=taem"]),
        ([ROW | {"team": ""}], {"tags": "team", "output": "output"}, []),
        (
            [ROW | {"items": [{"team": "blue"}]}],
            {"tags": ["items[*].team", "items[*].x"]},
            ["tags=items[*].x"],
        ),
        ([build_trial_record()], {"id": "ticket", "output": "reply"}, ["id=ticket", "output=reply"]),
    ],
)
def test_field_that_applies_to_no_record_is_reported(records, fields, expected):
    results = vally.grade({"name": "checks", "graders": [DONE_GRADER]}, records, fields=fields)

    assert [
        item.message.split()[1] for item in results.diagnostics if item.code == "field-unmatched"
    ] == expected
