"""The registry of loaded models, synchronized with a model store or a single file."""

import gc
import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from margrave.errors import InputError
from margrave.publishing.stores import FileFingerprint
from margrave.storage.object_store import UnreachableError
from margrave_service.errors import RequestError
from margrave_service.inference.loaded_model import LoadedModel
from margrave_service.inference.source import MISSING_FINGERPRINT, ModelSource
from margrave_service.logs import log_event, log_exception
from margrave_service.metrics import Metrics

# A file may be replaced by deleting and copying it, so its model stays loaded this long after it disappears.
REMOVAL_GRACE_SECONDS = 1.0
# A load can fail transiently, for example for lack of memory, so an unchanged file is retried.
RETRY_SECONDS = 30.0


@dataclass
class _FileState:
    fingerprint: FileFingerprint | None = None
    last_seen_at: float = 0.0
    retry_at: float = math.inf


class ModelRegistry:
    """The loaded models by name.

    One thread at a time refreshes it. `models` and `files` are copy-on-write, so reads need no lock.
    """

    def __init__(self, source: ModelSource, metrics: Metrics) -> None:
        """Load the models in `source`. A load error is raised for a single file, and logged for a store."""
        self.models: dict[str, LoadedModel] = {}
        self.files: dict[str, _FileState] = {}
        self.is_draining = False
        self._source, self._metrics = source, metrics
        self._startup_names: frozenset[str] | None = None
        self._is_store_unreachable = False
        metrics.ready.set_function(lambda: self._get_not_ready_reason() is None)
        self._refresh_models(is_startup=True)
        if not self.models:
            log_event("waiting for a model", logging.WARNING, at=source.location)

    def check_ready(self) -> None:
        if cause := self._get_not_ready_reason():
            raise RequestError("not_ready", cause)

    def get_model(self, name: str | None = None, version: str | None = None) -> LoadedModel:
        """Return the model called `name`, or the only model if `name` is None."""
        files = self.files
        if name is None and len(files) > 1:
            raise RequestError(
                "not_found", "Several models are served. Use /models/NAME/...; /models lists them."
            )
        loaded_model = self.models.get(next(iter(files), "") if name is None else name)
        if loaded_model is None:
            if name is None or not self.models:
                raise RequestError("not_ready", "No model is loaded yet. See the server log for the cause.")
            if name in files:
                raise RequestError(
                    "not_ready", f"The model {name!r} has not loaded. See the server log for the cause."
                )
            raise RequestError("not_found", f"Model {name[:80]!r} not found. /models lists the models.")
        if version is not None and version != loaded_model.version:
            raise RequestError(
                "not_found", f"The model {name!r} is served at version {loaded_model.version} only."
            )
        return loaded_model

    def get_ready_model(self, name: str, version: str | None = None) -> LoadedModel:
        """Like `get_model`, but also raise while the server is draining. Used by readiness probes."""
        if self.is_draining:
            self.check_ready()
        return self.get_model(name, version)

    @contextmanager
    def watch_source(self) -> Iterator[None]:
        """Poll the source for changes on a background thread until the context exits."""
        stop_event = threading.Event()

        def poll_source() -> None:
            while not stop_event.wait(self._source.poll_seconds):
                try:
                    self._refresh_models(is_startup=False)
                # Keep the thread alive: the next poll may succeed.
                except Exception as error:
                    log_exception("polling the model source failed", error)

        # A daemon thread, so that an unresponsive store cannot block process exit.
        threading.Thread(target=poll_source, name="margrave-reload", daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()

    def _get_not_ready_reason(self) -> str | None:
        if self.is_draining:
            return "The server is shutting down."
        if not self.models:
            return "No model is loaded yet."
        # Otherwise a rollout would replace the replicas that still serve those models.
        if any(name in self.files and name not in self.models for name in self._startup_names or ()):
            return "A model file present at startup failed to load. See the server log for the cause."
        return None

    def _refresh_models(self, is_startup: bool) -> None:
        """Synchronize with the source. If it is unreachable, keep the loaded models."""
        try:
            self._sync_models(self._source.read_fingerprints(), is_startup)
        except UnreachableError as error:
            if not self._is_store_unreachable:
                log_event("store unreachable", logging.WARNING, cause=str(error))
            self._is_store_unreachable = True
        else:
            if self._is_store_unreachable:
                log_event("store reachable again")
            self._is_store_unreachable = False
        self._metrics.store_unreachable.set(self._is_store_unreachable)

    def _sync_models(self, fingerprints: dict[str, FileFingerprint], is_startup: bool) -> None:
        """Load new and changed files, retry failed ones, and unload the models of deleted files."""
        now = time.monotonic()
        self.files = {name: _FileState() for name in fingerprints} | self.files
        if self._startup_names is None:
            self._startup_names = frozenset(fingerprints)
        for name, fingerprint in fingerprints.items():
            file = self.files[name]
            file.last_seen_at = now
            is_not_yet_created = fingerprint == MISSING_FINGERPRINT and name not in self.models
            if not is_not_yet_created and (fingerprint != file.fingerprint or now > file.retry_at):
                file.retry_at = math.inf if self._load_model(name, is_startup) else now + RETRY_SECONDS
                file.fingerprint = fingerprint
        for name in [
            name for name, file in self.files.items() if now - file.last_seen_at > REMOVAL_GRACE_SECONDS
        ]:
            self.files = {other_name: file for other_name, file in self.files.items() if other_name != name}
            self._startup_names -= {name}
            if name in self.models:
                self.models = {
                    other_name: loaded_model
                    for other_name, loaded_model in self.models.items()
                    if other_name != name
                }
                log_event("model removed", model=name)
            self._metrics.remove_model_series(name)

    def _load_model(self, name: str, is_startup: bool) -> bool:
        """Load and activate the model `name`, and return whether that succeeded."""
        metrics, current_version = self._metrics, self.models[name].version if name in self.models else None
        try:
            loaded_model = LoadedModel(name, self._source.load_model(name), metrics)
        except Exception as error:
            if isinstance(error, UnreachableError) or (is_startup and self._source.is_single_file):
                raise
            metrics.reloads.labels("failure").inc()
            metrics.load_failed.labels(name).set(1)
            if isinstance(error, InputError):
                log_event(
                    "model file refused", logging.ERROR, model=name, cause=str(error), serving=current_version
                )
            else:
                log_exception("model file refused", error, model=name, serving=current_version)
            return False
        self.models = self.models | {name: loaded_model}
        metrics.load_failed.labels(name).set(0)
        metrics.version_changes.labels(name).inc(current_version not in (None, loaded_model.version))
        log_event("model loaded", model=name, version=loaded_model.version)
        if not is_startup:
            metrics.reloads.labels("success").inc()
            # Free the previous version now: an idle server rarely collects garbage.
            gc.collect()
        return True
