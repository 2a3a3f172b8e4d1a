"""Validation of output paths before any work starts."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path

from margrave.errors import InputError
from margrave.storage.atomic_write import get_file_type


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.is_file() and first.samefile(second)
    return first.resolve() == second.resolve()


def _find_write_error(path: Path, reserved_paths: Mapping[str, Path]) -> str | None:
    """Return the reason why `path` cannot be written, or None if it can."""
    directory = path.resolve().parent
    for role, reserved_path in reserved_paths.items():
        if _is_same_file(path, reserved_path):
            return f"it is also {role}"
    file_type = get_file_type(path)
    if file_type == stat.S_IFDIR:
        return "it is a directory"
    if file_type and not os.access(path, os.W_OK):
        return "it is read-only"
    if file_type not in (None, stat.S_IFREG):
        return None
    if not directory.is_dir():
        return f"there is no directory {directory}"
    return None if os.access(directory, os.W_OK | os.X_OK) else f"the directory {directory} is read-only"


def check_output_paths(outputs: Mapping[str, Path | None], *inputs: object) -> None:
    """Raise `InputError` if an output is not writable, or would overwrite an input or another output.

    `outputs` maps each option's name to its path.
    """
    reserved_paths = {
        f"the input {path}": Path(path) for path in inputs if isinstance(path, str | os.PathLike)
    }
    for option, path in outputs.items():
        if path is None:
            continue
        try:
            reason = _find_write_error(path, reserved_paths)
        except OSError as error:
            reason = error.strerror or str(error)
        if reason:
            raise InputError(f"Cannot write {path}: {reason}. Set {option} to another path.")
        reserved_paths[f"the path of {option}"] = path
