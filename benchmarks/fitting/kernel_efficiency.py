"""Throughput of the fused kernel sum as a fraction of one core's peak multiply-add rate."""

from functools import partial

import numba
import numpy as np
from scipy.sparse import csr_array

from benchmarks.fitting.measurement import measure_min_time
from benchmarks.fitting.results import Table
from margrave.arrays import Array
from margrave.jit.simd import fma, get_dtype_lane_count, load, store
from margrave.model import Encoder, Kernel, Model, Output, Scaler

_CHAIN_COUNT, _ITERATION_COUNT = 6, 2_000_000
_SUPPORT_VECTOR_COUNT = _ROW_COUNT = 3072
_OUTPUT_BY_DTYPE: dict[type, Output] = {np.float32: "predict", np.float64: "margins"}


@numba.njit
def _run_fma_chains(values: Array, lane_count: int, iteration_count: int) -> None:
    """Run enough independent FMA chains, all in registers, to hide the instruction's latency."""
    a, b, c = load(values, 0), load(values, lane_count), load(values, 2 * lane_count)
    d, e, f = load(values, 3 * lane_count), load(values, 4 * lane_count), load(values, 5 * lane_count)
    half = values[-1]
    for _ in range(iteration_count):
        a, b, c = fma(a, half, half), fma(b, half, half), fma(c, half, half)
        d, e, f = fma(d, half, half), fma(e, half, half), fma(f, half, half)
    store(values, 0, a + b + c + d + e + f)


def _measure_peak_flops(dtype: type) -> float:
    lane_count = get_dtype_lane_count(dtype)
    function = partial(
        _run_fma_chains, np.full(_CHAIN_COUNT * lane_count + 1, 0.5, dtype), lane_count, _ITERATION_COUNT
    )
    function()
    return 2 * _CHAIN_COUNT * lane_count * _ITERATION_COUNT / measure_min_time(function, 0.5)


def _build_model(support_vectors: Array) -> Model:
    """Build a model whose bias keeps every row far from the boundary, so that labels need only float32."""
    column_count = support_vectors.shape[1]
    return Model(
        task="classify",
        classes=(0, 1),
        kernel=Kernel("rbf", 1 / column_count),
        encoder=Encoder.create_numeric(column_count),
        scaler=Scaler.make_identity(column_count),
        support_vectors=support_vectors,
        alphas=csr_array(np.ones((1, len(support_vectors)))),
        biases=np.ones(1),
    )


def measure_peak_fraction() -> Table:
    header = ["precision", "columns", "GFLOP/s", "peak GFLOP/s", "fraction of peak"]
    title = "RBF kernel sum on one core, counting only dot products. With int16, labels can exceed the peak"
    table = Table(title, header, [])
    rng = np.random.default_rng(0)
    for dtype, output in _OUTPUT_BY_DTYPE.items():
        peak_flops = _measure_peak_flops(dtype)
        for column_count in 16, 64, 256, 784:
            model = _build_model(rng.normal(size=(_SUPPORT_VECTOR_COUNT, column_count)))
            function = partial(model.score, rng.normal(size=(_ROW_COUNT, column_count)), (output,), threads=1)
            function()
            flops = 2 * _SUPPORT_VECTOR_COUNT * _ROW_COUNT * column_count / measure_min_time(function, 0.6)
            table.rows.append(
                [
                    dtype.__name__,
                    str(column_count),
                    f"{flops / 1e9:.0f}",
                    f"{peak_flops / 1e9:.0f}",
                    f"{flops / peak_flops:.0%}",
                ]
            )
    return table
