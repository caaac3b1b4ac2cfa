"""The execute stage, as an executor of the engine."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import ClassVar

from transports.errors import Failure
from vally.commands.bench.agents import AgentCall, require_program
from vally.commands.bench.config import BenchTarget, BenchTest
from vally.commands.bench.prompts import PROBLEM_FILE, build_executor_prompt
from vally.commands.bench.provisioner import AgentJob, WorkspaceProvisioner, write_workspace_file
from vally.commands.bench.solution import save_solution
from vally.executors.base import Executor, Send, Task
from vally.services import Services
from vally.workspaces.filesystem import run_tree_operation


class BenchExecutor(Executor, frozen=True):
    """An executor that runs the project's agent on one target. The prompt is the problem statement."""

    spends: ClassVar[bool] = False

    provisioner: WorkspaceProvisioner
    target: BenchTarget
    tests: Mapping[str, BenchTest]

    async def check(self, services: Services, model: str | None) -> None:
        """Raise `UserError` if the executor agent cannot start."""
        require_program(self.provisioner, "executor")

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Send]:
        """Provision the workspace of `task`, and yield a function that runs the agent in it."""
        provisioner = self.provisioner
        job = AgentJob("executor", self.target, self.tests[task.stimulus.name], task.log_dir)

        async def send_prompt(problem: str) -> None:
            await write_workspace_file(task.workspace, PROBLEM_FILE, problem)
            prompt = build_executor_prompt(
                provisioner.project.config, self.target, provisioner.source_cache.source_paths
            )
            result = await AgentCall(provisioner, job, task).run_prompt(prompt)
            try:
                files = await run_tree_operation(
                    [task.workspace.path],
                    save_solution,
                    task.workspace.path,
                    job.directory,
                    task.services.secrets,
                )
            except (OSError, ValueError) as error:
                raise Failure(f"could not save the agent's output: {error}", "storage") from error
            if result.exit_code is None:
                task.transcript.end_reason = "agent_timeout"
            # A crash without a solution, or a retryable API failure, is no evidence about the SDK.
            elif result.failure and (result.failure.is_retryable or not files):
                raise result.failure

        with provisioner.log_errors(job, "agent-error.log"):
            async with AsyncExitStack() as stack:
                try:
                    await stack.enter_async_context(provisioner.provision_workspace(job, task.workspace))
                except Failure as error:
                    raise Failure(str(error), "setup") from error
                yield send_prompt
