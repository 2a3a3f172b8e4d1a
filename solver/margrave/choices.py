"""Literal types of options that several layers share. It has no dependencies, so that --help is fast."""

from typing import Literal

KernelChoice = Literal["linear", "poly", "rbf", "laplacian", "sigmoid"]
GammaChoice = Literal["scale", "auto"]
ScaleChoice = Literal["auto", "standard", "minmax", "none"]
MulticlassChoice = Literal["ovo", "ovr"]
SplitChoice = Literal["auto", "shuffle", "group", "time"]
