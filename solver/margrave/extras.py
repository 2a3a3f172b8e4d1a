"""Error messages for missing optional dependencies (package extras)."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from margrave.errors import InputError

Extra = Literal["cloud", "cluster", "onnx"]


def build_install_command(extra: Extra) -> str:
    """Return the pip command that installs `extra` from the source recorded in direct_url.json."""
    from importlib.metadata import distributions

    records = (distribution.read_text("direct_url.json") for distribution in distributions(name="margrave"))
    origin = json.loads(next(records, None) or "{}")
    if not origin or origin.get("dir_info", {}).get("editable"):
        # pip resolves a bare name to the installed package.
        return f'pip install "margrave[{extra}]"'
    url = origin["url"]
    if vcs_info := origin.get("vcs_info"):
        url = f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
    return f'pip install "margrave[{extra}] @ {url}"'


@contextmanager
def require_extra(extra: Extra, purpose: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to an `InputError` with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}, which is not installed. "
            f"Run: {build_install_command(extra)}"
        ) from error
