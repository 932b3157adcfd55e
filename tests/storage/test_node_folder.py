import os

from vllm_collectors.observations import Life
from vllm_watchdog.storage import node_folder
from vllm_watchdog.storage.node_folder import NodeFolder


def leave(folder, server, *, size, at):
    folder.claim(server, Life(7, 1))
    bundle = folder.of(server) / "incidents/a.tar.gz"
    bundle.parent.mkdir()
    bundle.write_bytes(bytes(size))
    os.utime(bundle, (at, at))


def test_the_oldest_of_the_departed_go_first_and_nothing_else_is_touched(tmp_path):
    folder = NodeFolder(tmp_path, 250)
    for at, server in enumerate(("present", "oldest", "older", "newest"), 1):
        leave(folder, server, size=100, at=at)
    folder.claim("uneventful", Life(8, 1))
    folder.of("not-ours").mkdir()
    folder.prune({"present"})
    assert sorted(os.listdir(tmp_path / "servers")) == ["newest", "not-ours", "older", "present"]
    assert [each.id for each in folder.departed({"present"})] == ["newest", "older"]
    assert (folder.owner("older"), folder.owner("oldest")) == (Life(7, 1), None)


def test_the_newest_stays_whatever_its_size_and_their_number_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(node_folder, "MAX_DEPARTED", 2)
    roomy, tight = NodeFolder(tmp_path, 10_000), NodeFolder(tmp_path, 1)
    for at, server in enumerate("abc", 1):
        leave(roomy, server, size=100, at=at)
    for folder, kept in ((roomy, ["c", "b"]), (tight, ["c"])):
        folder.prune(())
        assert [each.id for each in folder.departed(())] == kept
