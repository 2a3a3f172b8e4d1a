"""`margrave demo`."""

from functools import partial
from importlib.resources import as_file, files
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory

from margrave.cli import interrupts
from margrave.cli.progress import show_progress
from margrave.cli.summary import print_model_summary
from margrave_service.command import DEFAULT_OPTIONS, serve
from margrave_service.server_options import ServerOptions

_DATA_ATTRIBUTION = "Palmer penguins, by Kristen Gorman, Allison Horst and Alison Hill (CC0)"


def demo(*, options: ServerOptions = DEFAULT_OPTIONS) -> None:
    with (
        show_progress("Training on the Palmer penguins"),
        as_file(files("margrave.cli.demo") / "penguins.csv") as data_path,
    ):
        from margrave.api import train
        from margrave.model import get_scorer

        model = train(data_path, "species", drop="year", probability=True)
        get_scorer(model).warm_up()
    print_model_summary(model, ("Source", _DATA_ATTRIBUTION), as_json=False)
    print(flush=True)
    with (
        TemporaryDirectory(prefix="margrave-") as temporary_directory,
        interrupts.register_cleanup(partial(rmtree, temporary_directory)),
    ):
        path = Path(temporary_directory) / "penguins.margrave"
        model.save(path)
        serve(path, options=options, show_example=True)
