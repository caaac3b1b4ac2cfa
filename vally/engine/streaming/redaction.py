"""Masks a record that is written back as raw JSON, whose unknown keys must be preserved."""

from typing import Any

from msgspec import Raw

from vally.records.kinds import RawFields
from vally.support.json_codec import decode_json, encode_json
from vally.support.secrets import Secrets

# As in `mask_result`, names, ids and paths are not masked, because other records and files refer to them.
_RECORD_IDENTIFIERS = frozenset(
    {"type", "status", "runId", "itemId", "evalName", "evalFilePath", "variant", "stimulus", "model"}
    | {"shardKey", "experiment", "savedWorkspace", "workspacePath", "errorSource", "errorKind"}
)
_NESTED_IDENTIFIERS = ("id", "workDir", "name", "stimulusName", "trajectoryId")


def has_known_secret(documents: list[bytes], secrets: Secrets) -> bool:
    """Return whether the JSON `documents` contain a secret's value. The slower format search is omitted."""
    return secrets.has_known_values and secrets.has_known_value_in(b",".join(documents))


def mask_fields(fields: RawFields, secrets: Secrets) -> None:
    """Mask `fields` in place, and set `redacted` if that changes the evidence in the trajectory."""
    for key, raw in list(fields.items()):
        if key in _RECORD_IDENTIFIERS or not secrets.has_secret_in(bytes(raw)):
            continue
        value = decode_json(raw)
        masked = _mask_object(value, secrets)
        if key == "trajectory" and isinstance(value, dict):
            if masked | {"stimulus": None} != value | {"stimulus": None}:
                fields["redacted"] = Raw(b"true")
            if "stimulus" in value:
                masked["stimulus"] = _mask_object(value["stimulus"], secrets)
        fields[key] = Raw(encode_json(masked))


def mask_converted_fields(fields: RawFields, secrets: Secrets, *, includes_trajectory: bool) -> None:
    """Mask, in place, the `fields` that were copied from another program's record."""
    for key in (
        "source",
        "error",
        "itemId",
        "stimulus",
        "trajectory" if includes_trajectory else "gradeResult",
    ):
        if key in fields:
            fields[key] = Raw(secrets.mask_json(bytes(fields[key])))


def _mask_object(value: Any, secrets: Secrets) -> Any:
    masked = secrets.mask_value(value)
    if isinstance(value, dict):
        masked |= {key: value[key] for key in _NESTED_IDENTIFIERS if key in value}
    return masked
