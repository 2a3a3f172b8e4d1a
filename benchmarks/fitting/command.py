"""The command line of `python -m benchmarks`."""

import platform
import re
import sys
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from msgspec.structs import replace

from benchmarks.cases import Case, find_data_files, load_split, load_suites
from benchmarks.fitting.comparison import PeerTimeouts, run_comparison
from benchmarks.fitting.extras import EXTRAS
from benchmarks.fitting.implementations import IMPLEMENTATIONS
from benchmarks.fitting.results import BenchmarkRun, read_run
from benchmarks.fitting.tables import format_duration, format_markdown
from margrave.errors import InputError
from margrave.model import count_usable_cores

_DEFAULT_SUITES = "public", "grids"

app = App(name="python -m benchmarks", default_parameter=Parameter(negative=()), version_flags=())


def _describe_environment() -> str:
    processor, versions = platform.machine(), [f"Python {platform.python_version()}"]
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in "margrave", "numba", "scikit-learn", "scikit-learn-intelex", "onnxruntime":
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return f"{processor}, {count_usable_cores()} cores; {', '.join(versions)}."


def _select_cases(names: tuple[str, ...]) -> tuple[list[tuple[str, str, Case]], list[str]]:
    """Return the (suite, name, case) tuples and the names of the extras that `names` selects."""
    cases = [
        (suite, name, case)
        for suite, suite_cases in load_suites().items()
        for name, case in suite_cases.items()
    ]
    valid_names = [*load_suites(), "extras", *(name for _, name, _ in cases), *EXTRAS]
    if unknown_names := [name for name in names if name not in valid_names]:
        raise InputError(f"unknown case {unknown_names[0]!r}; choose from {', '.join(valid_names)}")
    return (
        [(suite, name, case) for suite, name, case in cases if suite in names or name in names],
        [name for name in EXTRAS if name in names or "extras" in names],
    )


def _select_implementations(comma_separated_names: str | None) -> list[str]:
    names = comma_separated_names.split(",") if comma_separated_names else list(IMPLEMENTATIONS)
    if unknown_names := [name for name in names if name not in IMPLEMENTATIONS]:
        raise InputError(
            f"unknown implementation {unknown_names[0]!r}; choose from {', '.join(IMPLEMENTATIONS)}"
        )
    for name in names:
        if not IMPLEMENTATIONS[name].is_installed:
            print(f"skipping {name}, which is not installed", file=sys.stderr)
    return [
        name
        for name, implementation in IMPLEMENTATIONS.items()
        if name in names and implementation.is_installed
    ]


@app.default
def run_benchmarks(
    data: Path,
    /,
    *cases: str,
    implementations: str | None = None,
    max_timeout: float = 65,
    min_timeout: float = 3,
    max_rows: int = 1_000_000,
    output: Annotated[Path, Parameter(alias="-o")] = Path("build/benchmark.json"),
    update: bool = False,
    chart: Path | None = None,
) -> None:
    """Time Margrave against its peers, and print the results as Markdown.

    Parameters
    ----------
    data
        The directory of public data sets.
    cases
        Cases, suites (public, unseen, grids, shapes, avx2) or extras; public and grids by default.
    implementations
        Comma-separated implementations; by default, all that are installed.
    max_timeout
        Timeout for a peer's fit, in seconds.
    min_timeout
        Stop a peer's fit once it exceeds the fastest peer's time, but not before this many seconds.
    max_rows
        Maximum number of rows for the extras linear, scaling and covtype.
    output
        The JSON results file, written after every trial.
    update
        Keep the results already in the output file, replacing only those that are run again.
    chart
        Also write a chart to this .png or .svg file.
    """
    selected_cases, extras = _select_cases(cases or _DEFAULT_SUITES)
    implementation_names = _select_implementations(implementations)
    if not (max_timeout > 0 and min_timeout >= 0 and max_rows >= 1000):
        raise InputError(
            "expected --max-timeout > 0, --min-timeout >= 0 and --max-rows >= 1000; "
            f"got {max_timeout:g}, {min_timeout:g} and {max_rows}"
        )
    for _, _, case in selected_cases:
        find_data_files(case, data)  # Fail early if a file is missing.
    results = read_run(output) if update and output.exists() else BenchmarkRun(_describe_environment())
    output.parent.mkdir(parents=True, exist_ok=True)
    start_time = time.monotonic()

    def save_progress(message: str) -> None:
        results.save(output)
        print(f"[{time.monotonic() - start_time:4.0f} s] {message}", file=sys.stderr)

    for suite, name, case in selected_cases:
        case_results = results.suites.setdefault(suite, {}).setdefault(name, {})
        case = replace(case, slow_peers=()) if implementations else case
        for implementation_name in run_comparison(
            case,
            load_split(case, data),
            implementation_names,
            PeerTimeouts(max_timeout, min_timeout),
            case_results,
        ):
            result = case_results[implementation_name]
            duration = "> " * result.timed_out + format_duration(result.fit_seconds)
            save_progress(f"{name}, {implementation_name} {duration} {result.note or ''}")
    for name in extras:
        results.extras[name] = EXTRAS[name](data, max_rows)
        save_progress(name)
    show_results(output, chart=chart)


@app.command(name="show")
def show_results(results: Path, /, *, chart: Path | None = None) -> None:
    """Print the tables of an earlier run's JSON file, and optionally write its chart."""
    saved_run = read_run(results)
    print(format_markdown(saved_run))
    if chart:
        from benchmarks.fitting.chart import save_chart

        save_chart(saved_run, chart)


def main(arguments: list[str] | None = None) -> int:
    try:
        app(arguments, result_action="return_value")
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
