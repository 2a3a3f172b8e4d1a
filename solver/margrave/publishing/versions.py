"""The version history of one model in a store.

    NAME.margrave                       the live model
    .history/NAME/VERSION.margrave      a copy of each retained version
    .history/NAME/versions.json         the index of version metadata, newest first

The live file alone determines the live version, so replacing it is the atomic commit point. It is recorded
in the history both before and after the replacement, so the next publisher records a model that was copied
in manually or whose publisher was killed. A rollback sets `rolled_back` before the replacement, so that an
interrupted one is recognized. Entries with that flag stay in the index after their copies expire.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from margrave.errors import InputError, ModelFileError
from margrave.model import Model
from margrave.model.file_format import compute_version
from margrave.publishing.checks import ModelStats, Peak, Scores, get_recorded_scores
from margrave.publishing.stores import (
    HISTORY_DIRECTORY,
    MODEL_SUFFIX,
    ConflictError,
    Store,
    StoredFile,
    is_model_file,
)
from margrave.storage.object_store import UnreachableError

MAX_RETAINED_VERSIONS = 10
MAX_ATTEMPTS = 20


class Version(msgspec.Struct, frozen=True, kw_only=True):
    """The metadata of one version, as stored in versions.json. Pickles also refer to the fields by name."""

    name: str
    version: str
    live: bool = False
    time: datetime  # when it last became live
    how: Literal["published", "forced", "restored", "copied"]
    rows: int | None = None  # the training row count
    recorded: Scores | None = None  # the scores in the model's summary
    tested: Scores | None = None  # the scores on the test data of `publish`
    replaced: str | None = None  # the default target of a rollback from this version
    rolled_back: bool = False
    peak: Peak = Peak()

    @property
    def stats(self) -> ModelStats:
        return ModelStats(self.rows, self.recorded, self.tested)


def get_utc_now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _resolve_model_name(store: Store, name: str) -> str:
    """Return `name` if `store` lists it, else `name` without the file suffix, which must then be valid."""
    stem = name.removesuffix(MODEL_SUFFIX)
    is_valid = is_model_file(stem + MODEL_SUFFIX) and not {"/", "\\"} & set(stem)
    try:
        if (is_valid and stem == name) or name in store.list_models():
            return name
    except UnreachableError as error:
        # The first publication creates the directory.
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
    if not is_valid:
        raise InputError(f"Invalid model name {stem!r}. Use a file name without slashes or a leading dot.")
    return stem


class VersionHistory:
    """A snapshot of a model's files. `activate_version` fails if the live file has changed since."""

    def __init__(self, store: Store, name: str) -> None:
        name = _resolve_model_name(store, name)
        self.store, self.name = store, name
        self._live_key, self._history_prefix = name + MODEL_SUFFIX, f"{HISTORY_DIRECTORY}/{name}"
        self._index_key = f"{self._history_prefix}/versions.json"
        self.address = f"{store.address}/{self._live_key}"
        self._live_file = store.read(self._live_key)
        self.live_model: Model | None = None
        self.load_error: str | None = None  # set if the live file exists but cannot be loaded
        try:
            self.live_model = self._live_file and Model.from_bytes(self._live_file.content, self.address)
        except ModelFileError as error:
            self.load_error = str(error)
        index_entries = self._read_index()[1]
        self.entries = index_entries[:MAX_RETAINED_VERSIONS]
        self.rolled_back_versions = {entry.version for entry in index_entries if entry.rolled_back}
        self.has_unrecorded_rollback = False  # a rollback replaced the live file, but not the index
        if self._live_file and self.live_model:
            stats = ModelStats(self.live_model.summary.rows, get_recorded_scores(self.live_model))
            live_entry = Version(
                name=name,
                version=self.live_model.version,
                time=self._live_file.modified.replace(microsecond=0),
                how="copied",
                rows=stats.row_count,
                recorded=stats.recorded_scores,
                replaced=self.entries[0].version if self.entries else None,
                peak=Peak().merge_stats(stats),
            )
            for entry in self.entries[1:]:
                if entry.version == live_entry.version and self.entries[0].rolled_back:
                    live_entry = replace(entry, time=live_entry.time, how="restored", rolled_back=False)
                    self.has_unrecorded_rollback = True
            self.entries = _move_to_front(live_entry, self.entries)

    def list_versions(self) -> list[Version]:
        live_version = self.live_model and self.live_model.version
        return [
            replace(entry, live=True, rolled_back=False) if entry.version == live_version else entry
            for entry in self.entries
        ]

    def load_version(self, version: str) -> tuple[Model, bytes]:
        key = self._get_version_key(version)
        stored_file = self.store.read(key)
        if stored_file is None or compute_version(stored_file.content) != version:
            raise ModelFileError(f"{self.store.address}/{key} is missing or corrupt. Choose another version.")
        return Model.from_bytes(stored_file.content, key), stored_file.content

    def record_live_version(self, rolled_back: bool = False) -> None:
        """Record the live model in the history, and flag it if `rolled_back`. Back up an unreadable file."""
        if self._live_file and self.live_model:
            updated_entries = [replace(self.entries[0], rolled_back=True)] if rolled_back else []
            self._record_version(self._live_file.content, self.entries[0], updated_entries)
        elif self._live_file:
            # Its format may be newer than this release supports.
            self.store.write(
                f"{self._history_prefix}/unreadable", self._live_file.content, permissions_from=self._live_key
            )

    def activate_version(self, content: bytes, entry: Version) -> None:
        """Make `content` the live model and record `entry`, or raise `ConflictError`."""
        self.record_live_version(rolled_back=entry.how == "restored")
        self.store.compare_and_swap(self._live_key, self._live_file, content)
        try:
            self._record_version(content, entry, updated_entries=[entry])
        except (InputError, ConflictError) as error:
            raise InputError(f"{entry.version} is live, but its history was not written: {error}") from error

    def _record_version(
        self, content: bytes, entry: Version, updated_entries: Sequence[Version] = ()
    ) -> None:
        """Store a copy of a version and, if it is still live, put it first in the index.

        `updated_entries` replace entries that another publisher has indexed with less metadata.
        """
        key = self._get_version_key(entry.version)
        stored_copy = self.store.read(key)
        if stored_copy is None or stored_copy.content != content:
            self.store.write(key, content, permissions_from=self._live_key)
        updates_by_version = {existing.version: existing for existing in updated_entries}
        for _ in range(MAX_ATTEMPTS):
            # Read the index before the live file: a publisher updates the index before it replaces the live
            # file, which makes this compare-and-swap fail.
            index_file, old_entries = self._read_index()
            live_file = self.store.read(self._live_key)
            new_entries = (
                _move_to_front(entry, old_entries)
                if live_file and live_file.content == content
                else old_entries
            )
            new_entries = [updates_by_version.get(existing.version, existing) for existing in new_entries]
            if new_entries == old_entries:
                return
            expired_entries = new_entries[MAX_RETAINED_VERSIONS:]
            new_entries[MAX_RETAINED_VERSIONS:] = [
                expired for expired in expired_entries if expired.rolled_back
            ]
            with suppress(ConflictError):
                self.store.compare_and_swap(self._index_key, index_file, msgspec.json.encode(new_entries))
                for expired_entry in expired_entries:
                    self.store.delete(self._get_version_key(expired_entry.version))
                return
        raise ConflictError(self._index_key)

    def _get_version_key(self, version: str) -> str:
        return f"{self._history_prefix}/{version}{MODEL_SUFFIX}"

    def _read_index(self) -> tuple[StoredFile | None, list[Version]]:
        index_file = self.store.read(self._index_key)
        if index_file is None:
            return None, []
        try:
            return index_file, msgspec.json.decode(index_file.content, type=list[Version])
        except msgspec.DecodeError as error:
            raise InputError(
                f"{self.store.address}/{self._index_key} is corrupt ({error}). Delete it to reset the history. "
                "The model files in that directory are unaffected, and can be published again."
            ) from error


def _move_to_front(entry: Version, entries: list[Version]) -> list[Version]:
    """Return `entries` with `entry` first, or unchanged if that version is first already."""
    if entries and entries[0].version == entry.version:
        return entries
    return [entry, *(existing for existing in entries if existing.version != entry.version)]
