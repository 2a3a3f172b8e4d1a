"""The `margrave serve` command. The server is imported lazily, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from margrave_service.server_options import ServerOptions

DEFAULT_OPTIONS = ServerOptions()


def serve(
    model: Annotated[Path, Parameter(env_var="MARGRAVE_MODEL")],
    *,
    options: ServerOptions = DEFAULT_OPTIONS,
    show_example: Annotated[bool, Parameter(parse=False)] = False,
) -> None:
    """Serve a model over HTTP, and reload it when its file changes.

    Parameters
    ----------
    model
        A model file, or a store (a directory, or an s3://, gs:// or az:// URL) whose *.margrave files are
        served under their stems.
    """
    from margrave_service.server import run_server

    run_server(model, options, show_example=show_example)
