"""Output files, which a command replaces only if it then exits successfully."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from margrave.cli import interrupts
from margrave.storage.atomic_write import write_atomically

if TYPE_CHECKING:
    from margrave.model import Model


@contextmanager
def open_final_output(path: Path) -> Iterator[BinaryIO]:
    """Open the -o file for an atomic write. This must be the last step that can fail or be interrupted."""
    with write_atomically(path) as file:
        temporary_path = Path(file.name)  # equals `path` for a pipe or device
        with nullcontext() if temporary_path == path else interrupts.register_cleanup(temporary_path.unlink):
            yield file
            interrupts.begin_commit()


def save_model(model: Model, path: Path) -> None:
    interrupts.begin_commit()
    model.save(path)
