"""Model stores: a local directory or an object store prefix. A top-level NAME.margrave is a live model.

Both kinds replace a file atomically, and support compare-and-swap.
"""

import os
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from margrave.storage.atomic_write import get_file_type, write_atomically
from margrave.storage.object_store import (
    UnreachableError,
    create_client,
    parse_object_url,
    translate_client_errors,
)

MODEL_SUFFIX = ".margrave"
HISTORY_DIRECTORY = ".history"
_LOCK_TIMEOUT_SECONDS = 60

Location = str | os.PathLike[str]
FileFingerprint = tuple[Any, ...]  # changes whenever the file changes


class StoredFile(NamedTuple):
    content: bytes
    modified: datetime
    # the ETag and version ID, for conditional writes to an object store
    tags: Mapping[str, str] = {}


class ConflictError(Exception):
    """A compare-and-swap failed because another writer changed the file."""


def is_model_file(name: str) -> bool:
    return name.endswith(MODEL_SUFFIX) and name.isprintable() and not name.startswith(".")


class Store(ABC):
    """Files addressed by key, a path with forward slashes. Any method may raise `UnreachableError`."""

    address: str
    poll_interval_seconds: float  # how often a server should poll for changes

    @abstractmethod
    def list_models(self) -> dict[str, FileFingerprint]:
        """Return the fingerprint of each live model file, keyed by name without the suffix."""

    @abstractmethod
    def read(self, key: str) -> StoredFile | None:
        """Return the file at `key`, or None if it does not exist."""

    @abstractmethod
    def write(self, key: str, content: bytes, permissions_from: str | None = None) -> None:
        """Replace the file at `key`. A local file copies the permissions of the key `permissions_from`."""

    @abstractmethod
    def compare_and_swap(self, key: str, expected: StoredFile | None, content: bytes) -> None:
        """Write `content` if the file still equals `expected` (None: absent), else raise `ConflictError`.

        A file that already equals `content` is not a conflict.
        """

    @abstractmethod
    def delete(self, key: str) -> None: ...


def open_store(location: Location) -> Store:
    url = parse_object_url(location)
    return BucketStore(url) if url else LocalStore(Path(location).expanduser())


def read_file_fingerprint(path: Path) -> FileFingerprint:
    """Return the file's fingerprint, or an empty tuple if it is unreadable.

    Opening the file makes NFS revalidate its cached attributes, which stat alone would not.
    """
    try:
        with path.open("rb") as file:
            stat_result = os.fstat(file.fileno())
    except OSError:
        return ()
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


class LocalStore(Store):
    poll_interval_seconds = 0.2

    def __init__(self, path: Path) -> None:
        self.path = path
        self.address = str(path)

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnreachableError(
                f"Cannot access {error.filename or self.path}: {error.strerror or error}."
            ) from error

    def list_models(self) -> dict[str, FileFingerprint]:
        with self._translate_os_errors():
            paths = sorted(self.path.iterdir())
            return {
                path.stem: read_file_fingerprint(path)
                for path in paths
                if is_model_file(path.name) and get_file_type(path) == stat.S_IFREG
            }

    def read(self, key: str) -> StoredFile | None:
        with self._translate_os_errors(), suppress(FileNotFoundError), (self.path / key).open("rb") as file:
            return StoredFile(file.read(), datetime.fromtimestamp(os.fstat(file.fileno()).st_mtime, UTC))
        return None

    def write(self, key: str, content: bytes, permissions_from: str | None = None) -> None:
        path = self.path / key
        self._create_directory(path.parent)
        with write_atomically(path, permissions_from=self.path / (permissions_from or key)) as file:
            file.write(content)

    def _create_directory(self, directory: Path) -> None:
        """Create `directory` recursively with the store's owner and mode, for other publishers."""
        with self._translate_os_errors(), suppress(FileExistsError):
            if directory == self.path:
                directory.mkdir(parents=True)
                return
            self._create_directory(directory.parent)
            directory.mkdir()
            root_stat = self.path.stat()
            # best effort: the user or the file system may not allow it
            with suppress(OSError):
                directory.chmod(root_stat.st_mode)
                if sys.platform != "win32":
                    os.chown(directory, -1, root_stat.st_gid)
                    os.chown(directory, root_stat.st_uid, -1)

    def compare_and_swap(self, key: str, expected: StoredFile | None, content: bytes) -> None:
        from filelock import FileLock

        self._create_directory(self.path / HISTORY_DIRECTORY)
        # The OS releases the lock if the process dies. The mode is 0o666 because publishers may be different
        # users.
        with (
            self._translate_os_errors(),
            FileLock(self.path / HISTORY_DIRECTORY / ".lock", _LOCK_TIMEOUT_SECONDS, mode=0o666),
        ):
            current = self.read(key)
            if (current and current.content) not in (expected and expected.content, content):
                raise ConflictError(key)
            self.write(key, content)

    def delete(self, key: str) -> None:
        with self._translate_os_errors():
            (self.path / key).unlink(missing_ok=True)


class BucketStore(Store):
    poll_interval_seconds = 2.0  # each poll is a billed request

    def __init__(self, url: str) -> None:
        self.address = url
        self._listing_client = create_client(url, max_retries=1, timeout=timedelta(seconds=5))
        self._client = create_client(url, timeout=timedelta(minutes=5))

    def list_models(self) -> dict[str, FileFingerprint]:
        with translate_client_errors(self.address):
            objects = self._listing_client.list_with_delimiter()["objects"]
        return {
            path.stem: (entry["e_tag"], entry["last_modified"])
            for entry in objects
            if is_model_file((path := PurePosixPath(entry["path"])).name)
        }

    def read(self, key: str) -> StoredFile | None:
        with translate_client_errors(self.address), suppress(FileNotFoundError):
            response = self._client.get(key)
            metadata = response.meta
            tags = {name: metadata[name] for name in ("e_tag", "version") if metadata[name]}
            return StoredFile(bytes(response.bytes()), metadata["last_modified"], tags)
        return None

    def write(self, key: str, content: bytes, permissions_from: str | None = None) -> None:
        with translate_client_errors(self.address):
            # A killed multipart upload would leave orphaned parts.
            self._client.put(key, content, use_multipart=False)

    def compare_and_swap(self, key: str, expected: StoredFile | None, content: bytes) -> None:
        try:
            self._put_conditionally(key, expected, content)
        except (ConflictError, UnreachableError) as error:
            # The write may have been applied and its response lost. A retry then conflicts with that write.
            try:
                current = self.read(key)
            except UnreachableError as read_error:
                raise UnreachableError(
                    f"{read_error} The write of {key} may have been applied: check `margrave history`."
                ) from error
            if current is None or current.content != content:
                raise

    def _put_conditionally(self, key: str, expected: StoredFile | None, content: bytes) -> None:
        from obstore.exceptions import AlreadyExistsError, GenericError, PreconditionError

        condition = expected.tags if expected else "create"
        with translate_client_errors(self.address):
            # obstore does not retry a conditional write after a connection error.
            for retries_left in 2, 1, 0:
                try:
                    self._client.put(key, content, mode=condition, use_multipart=False)
                    return
                except AlreadyExistsError, PreconditionError:
                    raise ConflictError(key) from None
                except GenericError:
                    if not retries_left:
                        raise

    def delete(self, key: str) -> None:
        with translate_client_errors(self.address), suppress(FileNotFoundError):
            self._client.delete(key)
