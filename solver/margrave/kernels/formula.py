"""Kernel formulas, each a function of two rows' product and their two norms.

The product is x.z and the norm x.x, so that |x - z|^2 = norm + norm - 2 product. The L1 distance expands in
the same way, with sum min(x, z) as the product and sum x as the norm.
"""

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import jit_inline
from margrave.jit.exponential import exp2
from margrave.jit.simd import fma, load, maximum, minimum, splat, store
from margrave.kernels.registry import KERNELS, KernelKind, KernelName

EXPONENTIAL, POLYNOMIAL, SIGMOID = range(3)
# How a tile computes its products: by multiply-add, as minus half a distance, from a precomputed matrix, or
# from int16 rows.
MODE_PRODUCTS, MODE_DIFFERENCES, MODE_PRECOMPUTED, MODE_INT16 = range(4)

NEGLIGIBLE_KERNEL_VALUE = 2.0**-32  # estimates may skip smaller values, and add them to their error bound
_LOG2_E = math.log2(math.e)


class Kernel(msgspec.Struct, frozen=True):
    """A kernel and its parameters, as scikit-learn defines them."""

    name: KernelName = "rbf"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    @property
    def kind(self) -> KernelKind:
        return KERNELS[self.name]

    @property
    def is_local(self) -> bool:
        """Whether the kernel is a function of x - z that decays with distance (RBF or Laplacian)."""
        return self.kind.power is not None

    @property
    def row_factor(self) -> float:
        """A power of two that rescales gamma to about 1, so that rows fit float32's range unrounded."""
        if "gamma" not in self.kind.options:
            return 1.0
        return 2.0 ** min(math.frexp(self.gamma)[1] // (self.kind.power or 2), 1000)

    def to_formula(self, row_factor: float, mode: int = MODE_PRODUCTS) -> KernelFormula:
        """Return the parameters that compiled code uses, for rows that were multiplied by `row_factor`."""
        power = self.kind.power or 2
        gain = self.gamma / row_factor / row_factor ** (power - 1)
        match self.name:
            case "linear":
                return KernelFormula(POLYNOMIAL, mode, 1.0, 0.0, 1, power)
            case "poly":
                return KernelFormula(POLYNOMIAL, mode, gain, float(self.coef0), int(self.degree), power)
            case "sigmoid":
                return KernelFormula(SIGMOID, mode, 2 * _LOG2_E * gain, 2 * _LOG2_E * self.coef0, 1, power)
        return KernelFormula(EXPONENTIAL, mode, 2 * _LOG2_E * gain, 0.0, 1, power)


class KernelFormula(NamedTuple):
    """A kernel's parameters for compiled code.

    With t = gain * product + offset, an exponential kernel is 2^(t - gain (norm + norm) / 2), a polynomial
    kernel is t^degree, and the sigmoid kernel is 1 - 2 / (2^t + 1).
    """

    kind: int
    mode: int
    gain: float
    offset: float
    degree: int
    power: int  # 1 for the L1 distance's products, otherwise 2


@jit_inline
def add_dense_term(power: int, z: Any, x: float, product: Any) -> Any:
    return fma(z, x, product) if power == 2 else product + minimum(z, x)


@jit_inline
def add_sparse_term(power: int, z: Any, x: float, product: Any) -> Any:
    """Add a term that is zero if `x` or `z` is. For L1 it is their overlap, with |x| in the norm."""
    if power == 2:
        return fma(z, x, product)
    return fma(minimum(maximum(z, minimum(x, 0)), maximum(x, 0)), math.copysign(1.0, x), product)


@jit_inline
def add_difference_term(power: int, z: Any, x: float, product: Any) -> Any:
    return fma(z - x, (z - x) * -0.5, product) if power == 2 else fma(maximum(z - x, x - z), -0.5, product)


@jit_inline
def compute_norm_term(formula: KernelFormula, like: Array, norm: Any) -> Any:
    """Return one row's contribution to the kernel's argument, rounded identically for scalars and vectors."""
    slope = -0.5 * formula.gain if formula.kind == EXPONENTIAL else 0.0
    return fma(norm, like.dtype.type(slope), like.dtype.type(0.5 * formula.offset))


@jit_inline
def apply_formula(formula: KernelFormula, values: Array, offsets: Indices) -> None:
    """Replace the vector of arguments at each of `offsets` in `values` with kernel values."""
    if formula.kind == EXPONENTIAL:
        for offset in offsets:
            store(values, offset, exp2(load(values, offset)))
    elif formula.kind == SIGMOID:
        for offset in offsets:
            store(values, offset, 1.0 - 2.0 / (exp2(minimum(load(values, offset), 64.0)) + 1.0))
    else:
        for offset in offsets:
            argument, result = load(values, offset), splat(values, 1.0)
            for _ in range(formula.degree):
                result = result * argument
            store(values, offset, result)


def compute_diagonal(formula: KernelFormula, norms: Floats) -> Floats:
    """Return K(x, x) for rows with the squared norms `norms`."""
    if formula.kind == EXPONENTIAL:
        return np.ones(len(norms))
    argument = formula.gain * norms + formula.offset
    return np.tanh(argument / (2 * _LOG2_E)) if formula.kind == SIGMOID else argument**formula.degree


def compute_kernel_bound(formula: KernelFormula, norms: Floats) -> float:
    """Return an upper bound on |K(x, z)| among rows with the squared norms `norms`."""
    if formula.kind != POLYNOMIAL:
        return 1.0
    with np.errstate(over="ignore"):
        return float((formula.gain * norms.max(initial=0.0) + abs(formula.offset)) ** formula.degree)
