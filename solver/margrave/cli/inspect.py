"""`margrave inspect`."""

from margrave.cli.options import JsonFlag, ModelFile
from margrave.cli.summary import print_model_summary


def inspect(model: ModelFile, /, *, as_json: JsonFlag = False) -> None:
    from margrave.model import load

    loaded_model = load(model)
    print_model_summary(loaded_model, ("Version", loaded_model.version), as_json=as_json)
