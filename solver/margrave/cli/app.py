"""The lazily loaded commands, and the mapping from exceptions to exit codes."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from margrave.cli import interrupts
from margrave.errors import InputError, NotConvergedError, RefusedError
from margrave.jit import cpu_targets
from margrave.option_names import suggest_equivalent_option

EXIT_BAD_INPUT, EXIT_NOT_CONVERGED, EXIT_REFUSED = 2, 3, 4

_COMMANDS = {
    "demo": ("margrave.cli.demo.command", "Train on the bundled Palmer penguins, and serve the model."),
    "train": ("margrave.cli.train", "Fit a model to a data file."),
    "tune": ("margrave.cli.tune", "Select hyperparameters by cross-validation, and fit the best."),
    "compress": ("margrave.cli.compress", "Approximate a model with a reduced set of vectors."),
    "predict": ("margrave.cli.predict", "Write predictions for a file of any size, as CSV or Parquet."),
    "explain": ("margrave.cli.explain", "Write each feature's Shapley value for each prediction."),
    "evaluate": ("margrave.cli.evaluate", "Compute a model's metrics on labeled data."),
    "inspect": ("margrave.cli.inspect", "Print a model's summary."),
    "convert": ("margrave.cli.convert", "Import a LIBSVM model."),
    "compile": ("margrave.cli.compile", "Compile for this CPU ahead of time."),
    "publish": ("margrave.cli.publish", "Check a model against the live one, and make it live."),
    "history": ("margrave.cli.history", "List the versions that a store retains."),
    "rollback": ("margrave.cli.rollback", "Make an earlier version live again."),
    "export": ("margrave.cli.export", "Export a model to ONNX."),
    "serve": ("margrave_service.command", "Serve a model, or a directory of models, over HTTP."),
}


def _get_version() -> str:
    from importlib.metadata import version

    return version("margrave")


def _create_app() -> App:
    app = App(
        name="margrave",
        help="Fast, exact kernel SVMs, from a data file to a served model.",
        version=_get_version,
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
    )
    for position, (name, (module, summary)) in enumerate(_COMMANDS.items()):
        app.command(f"{module}:{name}", name=name, help=summary, sort_key=position)
    return app


def _format_usage_error(error: CycloptsError) -> str:
    """Return the error's message, or Margrave's equivalent if the option is another library's."""
    error.verbose = False
    if not isinstance(error, UnknownOptionError):
        return str(error)

    def to_keyword(flag: str) -> str:
        return flag.lstrip("-").replace("-", "_")

    flag = (error.token.keyword or error.token.value).partition("=")[0]
    valid_names = {to_keyword(name) for argument in error.argument_collection for name in argument.names}
    suggestion = suggest_equivalent_option(
        to_keyword(flag), valid_names, lambda name: f"--{name.replace('_', '-')}"
    )
    return f"Unknown option: {flag}. {suggestion}" if suggestion else str(error)


def _report_failure(exit_code: int, message: object, *details: str) -> int:
    from margrave.cli.terminal import print_error, print_messages

    print_error(str(message))
    print_messages(*details)
    return exit_code


def run_command(arguments: Sequence[str] | None) -> int:
    """Run a command line, and return its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments and arguments[0] == "serve":
            cpu_targets.activate_precompiled_target()  # before numba loads
        _create_app()(arguments)
        sys.stdout.flush()
    except CycloptsError as error:
        command = " ".join(["margrave", *(name for name in arguments[:1] if name in _COMMANDS)])
        return _report_failure(EXIT_BAD_INPUT, f"{_format_usage_error(error)} See `{command} --help`.")
    except InputError as error:
        return _report_failure(EXIT_BAD_INPUT, error)
    except ImportError as error:
        import_error = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if not isinstance(import_error, ModuleNotFoundError):
            raise
        return _report_failure(
            EXIT_BAD_INPUT,
            f"This command needs the package {import_error.name}, which is not installed.",
        )
    except MemoryError:
        return _report_failure(
            EXIT_BAD_INPUT, "Out of memory. Use fewer rows or columns, or a lower --memory."
        )
    except NotConvergedError as error:
        return _report_failure(EXIT_NOT_CONVERGED, error)
    except RefusedError as error:
        return _report_failure(EXIT_REFUSED, *str(error).splitlines())
    except OSError as error:
        # Redirect stdout, or flushing its buffer at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A broken pipe only means that a reader such as `head` has exited.
        if not isinstance(error, BrokenPipeError):
            return _report_failure(
                0 if interrupts.is_committing() else EXIT_BAD_INPUT, f"I/O error: {error}."
            )
    return 0
