import threading

import pytest

from vally.workspaces.filesystem import run_tree_operation


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("names", "uses_thread"),
    [(["a", "b/c"], False), (["a", "b/.git"], True), ([str(index) for index in range(65)], True)],
)
async def test_tree_operation_uses_thread_for_large_tree_or_repository(tmp_path, names, uses_thread):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    thread_id = await run_tree_operation([tmp_path], threading.get_ident)

    assert (thread_id != threading.get_ident()) == uses_thread
