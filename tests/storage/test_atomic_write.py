import os
import stat
import subprocess
import sys

import pytest

from margrave.storage.atomic_write import get_file_type, write_atomically

WRITER_SCRIPT = """
import sys
from margrave.storage.atomic_write import write_atomically
with write_atomically(sys.argv[1]) as file:
    print(flush=True)
    input()
"""


def write_file(path, **options):
    with write_atomically(path, **options) as file:
        file.write(b"new")


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="chown requires root")
def test_replace_preserves_owner_group_and_mode(tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    write_file(path)
    write_file(tmp_path / "copy", permissions_from=path)
    for file_stat in map(os.stat, tmp_path.iterdir()):
        assert (file_stat.st_uid, file_stat.st_gid, file_stat.st_mode & 0o777, file_stat.st_size) == (
            1234,
            5678,
            0o640,
            3,
        )


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="chown requires root")
def test_group_permissions_are_dropped_when_chown_fails(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    (path := tmp_path / "model").write_bytes(b"old")
    os.chown(path, 0, 5678)
    path.chmod(0o660)
    monkeypatch.setattr(os, "fchown", raise_permission_error)
    write_file(path)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("killed_writer_target", ["today.margrave", "yesterday.margrave"])
def test_only_stale_temporary_files_are_removed(tmp_path, killed_writer_target):
    (tmp_path / ".download.0123abcd.part").touch()
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / killed_writer_target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_file(tmp_path / "today.margrave")
        assert len(list(tmp_path.iterdir())) == 3
        writer.kill()
    write_file(tmp_path / "today.margrave")
    assert {path.name for path in tmp_path.iterdir()} == {"today.margrave", ".download.0123abcd.part"}


def test_file_type_distinguishes_a_missing_file_from_a_failed_lookup(tmp_path):
    (tmp_path / "file").touch()
    assert get_file_type(tmp_path) == stat.S_IFDIR
    assert get_file_type(tmp_path / "file") == stat.S_IFREG
    assert get_file_type(tmp_path / "missing") is get_file_type(tmp_path / "file" / "child") is None
    with pytest.raises(OSError, match="too long"):
        get_file_type(tmp_path / ("x" * 300))
