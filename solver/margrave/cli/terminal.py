"""Terminal output. Results go to stdout and messages to stderr; user text is never parsed as markup."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from margrave.formatting import escape_control_characters

_UNLIMITED_WIDTH = 10_000

stderr_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def to_escaped_text(value: object, style: str = "") -> Text:
    return Text(escape_control_characters(str(value)), style=style)


def print_messages(*lines: str) -> None:
    for line in lines:
        stderr_console.print(to_escaped_text(line))


def print_error(message: str) -> None:
    stderr_console.print(
        to_escaped_text("Error:", "bold red"), to_escaped_text(" ".join(message.splitlines()))
    )


def print_results(renderables: Iterable[RenderableType]) -> None:
    """Print `renderables` to stdout, wrapping lines only if it is a terminal."""
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as capture:
        for renderable in renderables:
            console.print(renderable)
    text = "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())
    sys.stdout.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


def print_json(payload: Mapping[str, Any]) -> None:
    import msgspec

    # msgspec writes NaN and infinity as null, and json escapes all but ASCII.
    print(json.dumps(json.loads(msgspec.json.encode(payload))))
