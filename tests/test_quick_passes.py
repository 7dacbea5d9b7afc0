"""Sparing upstream's passes their repeated work changes no byte of a file."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from test_template import EVERY_SWITCH, METADATA, SIZES, fine_tune, random_mask, saved

from nbhelpers import export
from nbhelpers._core.quick_passes import without_repeated_work
from nbhelpers.backends import BACKENDS
from nbhelpers.export import lowering

SHAPE = replace(EVERY_SWITCH, n_layers=1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", ["tutorial", "calibrated"])
def test_the_file_is_what_unpatched_passes_write(tmp_path, backend, recipe):
    mask = None if recipe == "tutorial" else random_mask(SHAPE, 1)
    options = export.plan(SHAPE, recipe, **SIZES, json_schema={"type": "boolean"} if mask else "")
    weights = saved(fine_tune(SHAPE, options.weight_settings, 1), tmp_path)

    def written():
        lowering.write_pte(SHAPE, options, backend, weights, METADATA, tmp_path / "pte", mask)
        return (tmp_path / "pte").read_bytes()

    quick = written()
    with mock.patch.object(lowering, "without_repeated_work", nullcontext):
        assert quick == written()


def test_a_changed_graph_still_runs_as_it_now_stands():
    module = torch.fx.symbolic_trace(lambda x: torch.neg(x))
    with without_repeated_work():
        (node,) = module.graph.find_nodes(op="call_function", target=torch.neg)
        node.target = torch.square
        module.recompile()
        assert module(torch.tensor(3)) == 9
