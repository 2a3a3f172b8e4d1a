"""The supported kernels by name. A new one also needs a name in `choices.py` and a formula in `formula.py`."""

from typing import TYPE_CHECKING, Literal, NamedTuple


class KernelKind(NamedTuple):
    title: str
    options: tuple[str, ...]  # the hyperparameters that its formula uses
    # The p in exp(-gamma sum |x - z|^p), which factorizes over the columns. None for a dot-product kernel.
    power: int | None = None


# Ordered from the least flexible to the most.
KERNELS = {
    "linear": KernelKind("linear", ()),
    "poly": KernelKind("polynomial", ("gamma", "degree", "coef0")),
    "rbf": KernelKind("RBF", ("gamma",), power=2),
    "laplacian": KernelKind("Laplacian", ("gamma",), power=1),
    "sigmoid": KernelKind("sigmoid", ("gamma", "coef0")),
}

if TYPE_CHECKING:
    KernelName = str
else:
    KernelName = Literal[*KERNELS]
