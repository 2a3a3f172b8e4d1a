"""A reference-counted cache of the inner products of high-dimensional folds, within a memory budget."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from functools import cached_property

from margrave.kernels.gram.inner_products import InnerProducts
from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.limits import ResourceLimits
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData

# Tasks run in fold order, so at most two consecutive folds are active. Running tasks keep their own
# references.
MAX_ACTIVE_FOLDS = 2


@dataclass(frozen=True)
class _TrainingDataWithProducts(TrainingData):
    products: InnerProducts

    @classmethod
    def from_training_data(
        cls, data: TrainingData, threads: int | None, limits: ResourceLimits
    ) -> _TrainingDataWithProducts:
        _, offset, scale = data.scaler
        products = InnerProducts.from_matrix(
            data.kernel, data.matrix, offset, scale, threads, limits.check_cancelled
        )
        return cls(**{field.name: getattr(data, field.name) for field in fields(data)}, products=products)

    @cached_property
    def gram(self) -> GramMatrix:
        return self.products.to_gram(self.kernel) or TrainingData.gram.func(self)  # type: ignore[attr-defined]


class _CacheEntry:
    def __init__(self) -> None:
        self.reference_count, self.lock = 0, threading.Lock()
        self.data: TrainingData | None = None


class ProductsCache:
    def __init__(self, fit_options: FitOptions) -> None:
        self._settings, self._entry_released = fit_options, threading.Condition()
        self._entries: dict[Hashable, _CacheEntry] = {}

    def call_with_products[Result](
        self,
        key: Hashable,
        data: TrainingData,
        limits: ResourceLimits,
        function: Callable[[TrainingData], Result],
    ) -> Result:
        """Call `function` with `data` and its cached inner products, waiting for cache capacity."""
        entry_bytes = InnerProducts.estimate_bytes(len(data.row_indices))
        capacity = min(MAX_ACTIVE_FOLDS, self._settings.memory_bytes // entry_bytes) or 1
        with self._entry_released:
            while key not in self._entries:
                for unused_key in [
                    other_key for other_key, entry in self._entries.items() if not entry.reference_count
                ]:
                    self._entries.pop(unused_key).data = None
                if len(self._entries) < capacity:
                    self._entries[key] = _CacheEntry()
                else:
                    self._entry_released.wait(0.1)
                    limits.check_cancelled()
            entry = self._entries[key]
            entry.reference_count += 1
        try:
            with entry.lock:
                if entry.data is None:
                    entry.data = _TrainingDataWithProducts.from_training_data(
                        data, self._settings.threads, limits
                    )
            return function(entry.data)
        finally:
            with self._entry_released:
                entry.reference_count -= 1
                self._entry_released.notify_all()
