"""The `margrave` command. Its modules import heavy libraries lazily, so that --help is fast."""

from margrave.cli.entry_point import main

__all__ = ["main"]
