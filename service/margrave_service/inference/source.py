"""The source of the models: a store, or a single file in a directory or bucket.

The source is polled, because only polling works on all of local disks, Kubernetes volumes (which swap a
symlink), network volumes without change events, and buckets.
"""

from pathlib import Path

from margrave.errors import InputError, ModelFileError
from margrave.model import Model, load
from margrave.publishing.stores import (
    MODEL_SUFFIX,
    FileFingerprint,
    Location,
    open_store,
    read_file_fingerprint,
)
from margrave.storage.object_store import parse_object_url

MISSING_FINGERPRINT: FileFingerprint = ("absent",)


class ModelSource:
    def __init__(self, location: Location) -> None:
        cloud_url = parse_object_url(location)
        self._path = path = Path(cloud_url) if cloud_url else Path(location).expanduser()
        self._is_local = cloud_url is None
        self.location = cloud_url or str(path)
        if cloud_url:
            self.is_single_file = path.suffix == MODEL_SUFFIX
        elif path.exists() or path.suffix:
            self.is_single_file = not path.is_dir()
        else:
            raise InputError(f"{path} does not exist. Give a model file, or a directory, which may be empty.")
        self._store = open_store(path.parent if self.is_single_file else path)
        self.poll_seconds = self._store.poll_interval_seconds

    def read_fingerprints(self) -> dict[str, FileFingerprint]:
        """Return, by model name, a value that changes whenever the model's file does."""
        if not self.is_single_file:
            return self._store.list_models()
        name = self._path.stem
        if self._is_local:
            return {name: read_file_fingerprint(self._path) if self._path.exists() else MISSING_FINGERPRINT}
        return {name: self._store.list_models().get(name, MISSING_FINGERPRINT)}

    def load_model(self, name: str) -> Model:
        path = self._path if self.is_single_file else self._path / f"{name}{MODEL_SUFFIX}"
        if self._is_local:
            return load(path)
        if (stored_object := self._store.read(path.name)) is None:
            raise ModelFileError(f"Cannot read {parse_object_url(path)}: the object does not exist.")
        return Model.from_bytes(stored_object.content, str(parse_object_url(path)))
