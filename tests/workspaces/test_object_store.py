import hashlib

import pytest

from vally.workspaces.object_store import GitObjectStore

pytestmark = pytest.mark.anyio


def compute_blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


async def test_many_files_are_stored_in_packs_with_exact_content(host_root):
    root = host_root / "evals"
    contents = {"empty": b"", "large": b"\0\r\n\xff" * 2**20, 'a\n"b': b"blob\ndata 1\n", "duplicate": b"7"}
    contents |= {str(number): b"%d" % number for number in range(200)}
    for name, content in contents.items():
        (root / name).write_bytes(content)
    (root / "link").symlink_to("large")

    blob_ids = await GitObjectStore(host_root / "repository", host_root / "store").add_blobs(
        root, list(contents), ["link"]
    )

    assert blob_ids.pop("link") == compute_blob_id(b"large")
    assert blob_ids == {name: compute_blob_id(content) for name, content in contents.items()}
    assert len(list((host_root / "store/objects").glob("*/*"))) < 10


async def test_diff_of_packed_files_rebuilds_the_workspace(harness):
    environment = {"commands": ["for name in $(seq 200); do echo old$name > $name; done"]}
    async with harness.prepare_workspace(environment) as workspace:
        await harness.run_agent_script(workspace, "for name in $(seq 150); do echo new$name > $name; done")
        diff = await workspace.compute_diff()

    assert diff.text.count("diff --git") == 150
    assert "-old77\n+new77\n" in diff.text
    async with harness.rebuild_workspace(environment, diff.patch) as workspace:
        assert (workspace.path / "77").read_text() == "new77\n"


@pytest.mark.parametrize(("size", "has_repository"), [(10, False), (2**19, True)])
async def test_only_large_content_is_written_before_a_commit(host_root, size, has_repository):
    root, content = host_root / "evals", b"a" * size + b"\n"
    (root / "file").write_bytes(content)
    store = GitObjectStore(host_root / "repository", host_root / "store")

    blob_ids = await store.add_blobs(root, ["file"], [])

    assert (host_root / "store").exists() == has_repository
    commit_ids = await store.commit_trees([{}, {"file": ("100644", blob_ids["file"])}])
    assert (await store.diff_commits(commit_ids)).endswith(b"+" + content)
