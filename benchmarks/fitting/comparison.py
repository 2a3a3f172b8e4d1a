"""Run one case: a trial of each implementation, followed by verification of its solution."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.cases import Case, TrainTestSplit
from benchmarks.fitting.implementations import IMPLEMENTATIONS
from benchmarks.fitting.results import MARGRAVE, TrialResult
from benchmarks.fitting.trial import TrialConfig, TrialOutput, get_batch_indices
from benchmarks.fitting.verification import SolutionVerifier

_AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+sse4.2,+avx,+avx2,+fma,+bmi,+bmi2,+popcnt",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
_LARGE_CACHE_MB = 4000


@dataclass(frozen=True)
class PeerTimeouts:
    max_seconds: float  # Applies to every peer's fit.
    min_seconds: float  # A peer runs at least this long, even if another peer was faster.


@contextmanager
def stage_split(split: TrainTestSplit) -> Iterator[Path]:
    """Pickle `split` for the trial processes, and yield the temporary directory that holds it."""
    with tempfile.TemporaryDirectory(prefix="margrave-benchmark-") as name:
        with (Path(name) / "split").open("wb") as file:
            pickle.dump(split, file, protocol=5)
        yield Path(name)


@contextmanager
def _limit_cpu_affinity(core_count: int | None) -> Iterator[None]:
    """Restrict the process to `core_count` cores. Child processes inherit this and size their pools by it."""
    if core_count is None:
        yield
        return
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(original_cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cores)


def run_trial_process(config: TrialConfig, work_directory: Path) -> TrialOutput:
    """Run one trial in a subprocess. A timeout or failure is recorded in the result."""
    started_path = work_directory / "started"
    output_path = work_directory / "output"
    log_path = work_directory / "log"
    started_path.unlink(missing_ok=True)
    (work_directory / "config").write_bytes(pickle.dumps(config))
    with _limit_cpu_affinity(config.case.cores), log_path.open("wb") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.fitting.trial", str(work_directory)],
            cwd=Path(__file__).parents[2],
            env=os.environ | (_AVX2_ENVIRONMENT if config.case.avx2 else {}),
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    try:
        exit_code = process.wait()
    finally:
        # A search that timed out leaves its workers running.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    if exit_code == 0:
        return TrialOutput(*pickle.loads(output_path.read_bytes()))
    if exit_code == -signal.SIGALRM and started_path.exists():
        return TrialOutput(
            TrialResult(fit_seconds=config.timeout, timed_out=True, container=started_path.read_text())
        )
    lines = log_path.read_text(errors="replace").strip().splitlines()
    print(*lines, sep="\n", file=sys.stderr)
    return TrialOutput(TrialResult(note=f"failed: {lines[-1][:100] if lines else f'exit code {exit_code}'}"))


def _run_with_best_cache_size(
    config: TrialConfig, split: TrainTestSplit, work_directory: Path
) -> TrialOutput:
    """Return the faster trial of two cache sizes. A large cache saves kernel work but costs allocation."""
    default_trial = run_trial_process(config, work_directory)
    row_count = len(split.y_train) * (0.8 if config.case.grid else 1)
    if (
        config.implementation == MARGRAVE
        or default_trial.result.fit_seconds is None
        or 4 * row_count**2 < config.case.peer_cache_mb * 1e6
    ):
        return default_trial
    large_cache_case = msgspec.structs.replace(config.case, peer_cache_mb=_LARGE_CACHE_MB)
    large_cache_trial = run_trial_process(
        replace(
            config,
            case=large_cache_case,
            timeout=min(config.timeout or np.inf, 1.5 * default_trial.result.fit_seconds),
        ),
        work_directory,
    )
    if (
        large_cache_trial.result.timed_out
        or (large_cache_trial.result.fit_seconds or np.inf) >= default_trial.result.fit_seconds
    ):
        return default_trial
    large_cache_trial.result.note = large_cache_trial.result.note or f"{_LARGE_CACHE_MB // 1000} GB cache"
    return large_cache_trial


def _compute_timeout(
    name: str, case: Case, split: TrainTestSplit, results: dict[str, TrialResult], timeouts: PeerTimeouts
) -> float | None:
    """Return the time after which the peer `name` cannot be the fastest, so stopping it is harmless."""
    if name == MARGRAVE:
        return None
    # intelex uses its own multiclass prediction code only after its own fit.
    needs_own_fit = name.startswith("intelex") and case.estimator.endswith("SVC") and split.y_train.max() > 1
    other_fit_seconds = [
        result.fit_seconds
        for other_name, result in results.items()
        if other_name not in (MARGRAVE, name) and result.fit_seconds
    ]
    if not other_fit_seconds or (needs_own_fit and not case.grid):
        return timeouts.max_seconds
    return min(timeouts.max_seconds, max(min(other_fit_seconds), timeouts.min_seconds))


def run_comparison(
    case: Case,
    split: TrainTestSplit,
    names: Sequence[str],
    timeouts: PeerTimeouts,
    results: dict[str, TrialResult],
) -> Iterator[str]:
    """Run the implementations in `names`, and yield each name after storing its result in `results`.

    `results` may already hold the results of an earlier run.
    """
    margrave_solution, batch_indices = None, get_batch_indices(len(split.y_test))
    expected_predictions = {}
    with stage_split(split) as work_directory:
        for index, name in enumerate(names):
            implementation = IMPLEMENTATIONS[name]
            result, solution, predictions = TrialResult(), None, None
            if name in case.slow_peers:
                result.note = "fit not run"
            elif implementation.can_fit:
                # Results that this run will replace do not affect the timeout.
                retained_results = {
                    other_name: results[other_name] for other_name in results.keys() - set(names[index:])
                }
                config = TrialConfig(
                    case, name, _compute_timeout(name, case, split, retained_results, timeouts)
                )
                result, solution, predictions = _run_with_best_cache_size(config, split, work_directory)
            elif not margrave_solution:
                continue

            reference_name = name
            if solution:
                verifier = SolutionVerifier(case, split, solution)
                expected_predictions[name] = verifier.predict(split.X_test, break_ties=name == MARGRAVE)
                result.kkt_gap = verifier.compute_kkt_gap()
                result.score = verifier.compute_score(expected_predictions[name])
                margrave_solution = solution if name == MARGRAVE else margrave_solution
            elif margrave_solution and (
                result.timed_out or name in case.slow_peers or not implementation.can_fit
            ):
                prediction_result, _, predictions = run_trial_process(
                    TrialConfig(case, name, imported_solution=margrave_solution, container=result.container),
                    work_directory,
                )
                note = result.note or prediction_result.note
                result = msgspec.structs.replace(
                    prediction_result, fit_seconds=result.fit_seconds, timed_out=result.timed_out, note=note
                )
                reference_name = MARGRAVE if len(margrave_solution.intercept) == 1 else "imported"
                if reference_name not in expected_predictions:
                    expected_predictions[reference_name] = SolutionVerifier(
                        case, split, margrave_solution
                    ).predict(split.X_test, break_ties=False)
            if predictions is not None and not case.is_regression:
                expected_labels = expected_predictions[reference_name][batch_indices[: len(predictions)]]
                result.differing_labels = int(np.count_nonzero(predictions != expected_labels))
            results[name] = result
            yield name
