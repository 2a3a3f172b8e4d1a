"""Options that set the size of a reduced-set model."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from margrave.errors import InputError
from margrave.kernels.registry import KERNELS

MAX_VECTORS = 10_000


@dataclass(frozen=True)
class CompressionOptions:
    """A vector count, or "auto" for the smallest set whose validation score drops by at most `max_loss`."""

    vectors: int | str = "auto"
    max_loss: float = 0.005

    def __post_init__(self) -> None:
        vectors, max_loss = self.vectors, self.max_loss
        if isinstance(vectors, str) and vectors.strip().isdecimal():
            vectors = int(vectors)
        if vectors != "auto":
            is_integer = isinstance(vectors, Integral) and not isinstance(vectors, bool)
            if not (is_integer and 0 < int(vectors) <= MAX_VECTORS):
                raise InputError(
                    f"vectors must be auto or an integer from 1 to {MAX_VECTORS:,}, not {self.vectors!r}"
                )
            object.__setattr__(self, "vectors", int(vectors))
        if not (isinstance(max_loss, Real) and math.isfinite(max_loss) and 0 <= float(max_loss) < 1):
            raise InputError(f"max_loss must be at least 0 and below 1, not {max_loss!r}")

    @property
    def vector_count(self) -> int | None:
        """The requested vector count, or None for "auto"."""
        return self.vectors if isinstance(self.vectors, int) else None

    @staticmethod
    def check_kernel(name: str) -> None:
        """Raise InputError unless the kernel `name` supports reduced sets."""
        if KERNELS[name].power:
            return
        supported_kernels = " and ".join(kind.title for kind in KERNELS.values() if kind.power)
        hint = "Train with one of those, or keep the exact model."
        if name == "linear":
            hint = "A linear model needs no compression: it has one weight vector per subproblem."
        raise InputError(
            f"--vectors supports the {supported_kernels} kernels, not {KERNELS[name].title}. {hint}"
        )
