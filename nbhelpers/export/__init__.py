"""Quantize a model once, then lower it to a `.pte` for each back end."""

from nbhelpers.export.artifacts import (
    control_for,
    lower,
    quantize,
    source_model,
    why_larger,
    with_recipe,
    with_schema,
)
from nbhelpers.export.foreign import adopt
from nbhelpers.export.options import Options
from nbhelpers.export.program import Program
from nbhelpers.export.recipes import RECIPES, plan
from nbhelpers.export.sizes import estimate_parts, estimates, file_bytes
