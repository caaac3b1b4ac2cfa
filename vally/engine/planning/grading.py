"""The cases of a spec, for the commands that grade and run no agent."""

from msgspec.structs import replace

from vally.datasets.selection import StimulusSelection
from vally.engine.masking import find_spec_secrets
from vally.engine.plan import Case, TrialPolicy
from vally.engine.planning.cases import iterate_cases
from vally.engine.session import Session
from vally.errors import UserError
from vally.spec.diagnostics import raise_on_errors
from vally.spec.load import SpecFile
from vally.support.text import format_name_list
from vally.validation.registries import SpecRegistries
from vally.validation.spec import check_spec

# Grading runs no agent, so errors in what only an agent needs do not stop it.
# An invalid pattern or glob is then an error of its grader alone, as in Microsoft Vally.
_AGENT_CODES = ("environment-file-", "attachment-", "executor-config-", "invalid-pattern")
_MAX_LISTED_NAME_COUNT = 20


def build_grading_cases(
    session: Session,
    file: SpecFile,
    registries: SpecRegistries,
    stimulus_name: str | None = None,
    selection: StimulusSelection | None = None,
    *,
    requires_stimuli: bool = True,
) -> list[Case]:
    """Return a case without an agent for each stimulus of `file`, and for each row of its data sets.

    With a `selection`, only its cases are returned, and their rows are not loaded. Without
    `requires_stimuli`, a spec without stimuli produces one case without a prompt.

    Raises:
        UserError: The spec is invalid, or has no stimulus `stimulus_name`.
    """
    if stimulus_name is not None and not file.has_stimuli:
        raise UserError(
            "--stimulus: the spec has no `stimuli`, so it applies to every record. Remove the flag."
        )
    session.services.secrets.add(find_spec_secrets(file))
    spec = file.spec
    diagnostics = (
        diagnostic
        for diagnostic in check_spec(file, registries)
        if not diagnostic.code.startswith(_AGENT_CODES)
    )
    for warning in raise_on_errors(diagnostics):
        session.services.notify(warning)
    trials = TrialPolicy(threshold=spec.scoring.threshold if spec.scoring else None)
    cases = [
        replace(case if selection else loaded, trials=trials)
        for case, loaded in iterate_cases(
            session, file, registries, selection or StimulusSelection(), requires_stimuli=requires_stimuli
        )
    ]
    if stimulus_name is not None and all(case.stimulus.name != stimulus_name for case in cases):
        names = format_name_list([case.stimulus.name for case in cases], _MAX_LISTED_NAME_COUNT)
        raise UserError(f"--stimulus: the spec has no {stimulus_name!r}. Use one of: {names}.")
    return cases
