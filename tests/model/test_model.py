"""The public surface of Model."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import margrave
from fit_helpers import make_noisy_problem

PUBLIC_METHODS_AND_PROPERTIES = {
    "decision",
    "explain",
    "from_bytes",
    "predict",
    "probabilities",
    "save",
    "score",
    "to_bytes",
    "version",
}


def test_public_names_are_the_documented_members_and_the_stored_fields():
    rows, labels = make_noisy_problem(0, 60, 3)
    model = margrave.Model.from_bytes(margrave.train(rows, labels).to_bytes())
    model.explain(rows[:1])  # fills the cached properties
    public_names = {name for name in dir(model) if not name.startswith("_")}
    assert public_names == PUBLIC_METHODS_AND_PROPERTIES | {field.name for field in fields(model)}


@pytest.mark.parametrize("name", sorted(PUBLIC_METHODS_AND_PROPERTIES))
def test_public_member_is_documented(name):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    assert re.search(rf"`([Mm]odel\.)?{name}[(`]", page)
