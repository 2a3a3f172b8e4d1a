"""Atomic file replacement: readers see either the old file or the complete new one."""

import errno
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from margrave.errors import InputError

if sys.platform != "win32":
    import fcntl

_ACL_XATTR = "system.posix_acl_access"
_OTHER_TO_GROUP_SHIFT = 3  # from the "other" permission bits to the group bits


def get_file_type(path: Path) -> int | None:
    """Return the `stat.S_IF*` type of the file at `path`, or None if there is none.

    Raises OSError if that cannot be determined, as with a denied permission or an over-long name, where
    `Path.exists`, `is_file` and `is_dir` return False.
    """
    try:
        return stat.S_IFMT(path.stat().st_mode)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], permissions_from: Path | None = None
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the context exits without an exception.

    It gets the owner, group and permissions of `permissions_from`, by default the file that it replaces.
    """
    output_path = Path(path)
    try:
        # write directly to a pipe or device
        if get_file_type(output_path) not in (None, stat.S_IFREG):
            with output_path.open("wb") as file:
                yield file
            return
        target = output_path.resolve()
        _remove_stale_temporary_files(target)
        with _open_temporary_file(target, permissions_from or target) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows cannot rename an open file
                file.close()
            Path(file.name).replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {output_path}: {error.strerror or error}") from error


@contextmanager
def _open_temporary_file(target: Path, permissions_from: Path) -> Iterator[BinaryIO]:
    """Create a temporary file in the directory of `target`.

    It is locked while open, which distinguishes it from a stale file left by a killed process.
    """
    mode = 0o600 if (should_copy_permissions := get_file_type(permissions_from) is not None) else 0o666
    while True:
        temporary_path = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
        try:
            with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # the file system may not support locks
                        fcntl.flock(file, fcntl.LOCK_EX)
                    # another writer removed it as stale before it was locked
                    if not temporary_path.exists():
                        continue
                    if should_copy_permissions:
                        _copy_permissions(permissions_from, file.fileno())
                yield file
                return
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def _copy_permissions(source: Path, file_descriptor: int) -> None:
    """Copy the owner, group, mode and ACL of `source` as far as permitted, without widening access."""
    source_stat = source.stat()
    for owner, group in (-1, source_stat.st_gid), (source_stat.st_uid, -1):
        with suppress(OSError):
            os.fchown(file_descriptor, owner, group)
    mode = stat.S_IMODE(source_stat.st_mode)
    if os.fstat(file_descriptor).st_gid != source_stat.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << _OTHER_TO_GROUP_SHIFT
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(file_descriptor, _ACL_XATTR, os.getxattr(source, _ACL_XATTR))
    os.fchmod(file_descriptor, mode)


def _remove_stale_temporary_files(target: Path) -> None:
    """Remove unlocked temporary files of `target` and of any model in its directory.

    Other models are included because a job may use a different file name on each run.
    """
    is_temporary_name = re.compile(
        rf"\.({re.escape(target.name[:100])}|.*\.margrave)\.[0-9a-f]{{8}}\.part"
    ).fullmatch
    for temporary_path in target.parent.glob(".*.part"):
        with suppress(OSError):
            if not is_temporary_name(temporary_path.name) or not temporary_path.is_file():
                continue
            if sys.platform == "win32":  # Windows cannot delete an open file
                temporary_path.unlink()
                continue
            with temporary_path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                temporary_path.unlink()
