"""Which methods a fit ran, and the time in each of its phases."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum, auto
from threading import get_ident
from typing import Literal, get_args

from margrave.jit.compiler import read_clock

Phase = Literal["setup", "initial_solution", "smo", "newton", "estimation", "certification"]


class Method(StrEnum):
    """A method of the solver, or an optimization within one. docs/solver.md describes each."""

    STORED_GRAM = auto()
    DEDUPLICATION = auto()
    REGIONS = auto()
    PRIMAL_NEWTON = auto()
    COORDINATE_DESCENT = auto()
    BATCH_SMO = auto()
    FLOAT32_SCREENING = auto()
    SCREENING_FALLBACK = auto()
    SMALL_SMO = auto()
    BLOCK_SMO = auto()
    SAMPLE_DESCENT = auto()
    SHRINKING = auto()
    ROW_CACHE = auto()
    PAIRED_VARIABLES = auto()
    EARLY_CERTIFICATION = auto()
    FLOAT64_BLOCKS = auto()
    SUBSET_NEWTON = auto()
    BORDERED_CHOLESKY = auto()
    LOW_RANK_NEWTON = auto()


class _PhaseTimer:
    """Adds a `with` block's duration to `totals[key]`. A class has less overhead than `contextmanager`."""

    def __init__(self, totals: dict[tuple[int, Phase], float], key: tuple[int, Phase]) -> None:
        self._totals, self._key = totals, key

    def __enter__(self) -> None:
        self._start_time = read_clock()

    def __exit__(self, *_: object) -> None:
        self._totals[self._key] += read_clock() - self._start_time


class Diagnostics:
    """The methods and phase times of one or more subproblems. Several threads may record concurrently."""

    def __init__(self) -> None:
        self.methods: set[Method] = set()
        # Keyed by thread as well as phase, so that no two threads update the same total.
        self._seconds: dict[tuple[int, Phase], float] = defaultdict(float)

    @classmethod
    def merge(cls, parts: Iterable[Diagnostics]) -> Diagnostics:
        """Return the sum of `parts`. An object that several subproblems share is counted once."""
        merged = cls()
        for part in set(parts):
            merged.methods |= part.methods
            for key, seconds in part._seconds.items():
                merged._seconds[key] += seconds
        return merged

    def time_phase(self, phase: Phase) -> _PhaseTimer:
        """Return a context manager that adds its duration, excluding compilation, to `phase`."""
        return _PhaseTimer(self._seconds, (get_ident(), phase))

    @property
    def phase_seconds(self) -> dict[Phase, float]:
        """The seconds in each phase that ran, summed over subproblems, including concurrent ones."""
        totals: dict[Phase, float] = defaultdict(float)
        for (_, phase), seconds in self._seconds.items():
            totals[phase] += seconds
        return {phase: totals[phase] for phase in get_args(Phase) if phase in totals}

    def __str__(self) -> str:
        methods = ", ".join(method for method in Method if method in self.methods)
        times = ", ".join(f"{phase}={seconds:.4f}" for phase, seconds in self.phase_seconds.items())
        return f"methods: {methods or 'none'}; seconds: {times}"
