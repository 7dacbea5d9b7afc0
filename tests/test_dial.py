"""`max_megabytes`: no file is larger than was asked, and the spare bytes remove error."""

import json
import random
import re
from dataclasses import replace

import pytest
import tiny

from nbhelpers import export, quality
from nbhelpers._core import CookbookError
from nbhelpers.backends import BACKENDS
from nbhelpers.export import dial
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.export.sizes import run_bytes
from nbhelpers.model.shape import KNOWN_SHAPES
from nbhelpers.quantize.precision import needed_first, upgrade_sizes, usual_upgrades

ONE_B = replace(KNOWN_SHAPES["meta-llama/Llama-3.2-1B-Instruct"], tied=True)


def dial_of(notes, program):
    path = notes.workspace.open(program.weights).folder / WEIGHTS_FILE
    return dial.read_dial(notes.model().shape, program.options, program.backend, path)


def test_a_size_below_the_smallest_is_refused_at_once_with_a_size_that_is_not():
    with pytest.raises(CookbookError, match="smallest vulkan file needs") as refusal:
        export.plan(ONE_B, "calibrated", list(BACKENDS), max_megabytes=500)
    least = float(re.search(r"needs ([\d.]+) MB", str(refusal.value))[1])
    options = export.plan(ONE_B, "calibrated", list(BACKENDS), max_megabytes=least)
    assert export.file_bytes(ONE_B, options, "vulkan") == pytest.approx(least * 1e6)
    with pytest.raises(CookbookError, match="smallest vulkan file"):
        export.plan(ONE_B, "calibrated", list(BACKENDS), max_megabytes=least - 0.02)


@pytest.mark.parametrize("recipe", ["lean", "tutorial"])
def test_a_size_needs_calibration(recipe):
    with pytest.raises(CookbookError, match="Use the recipe calibrated"):
        export.plan(ONE_B, recipe, ["xnnpack"], max_megabytes=5000)


def test_spare_bytes_go_first_to_what_removes_most_error_for_each():
    costs, errors = {"a": 10, "b": 100, "c": 10, "d": 1}, {"a": 1, "b": 5, "c": 3, "d": 0.01}
    choice = dial.Dial(1000, costs, errors, dict.fromkeys(costs))
    assert choice.best(1000) == []
    assert choice.best(1010) == ["c"]
    assert choice.best(1120) == ["a", "b", "c"]
    assert choice.best(1119) == ["a", "c", "d"]  # what is left goes to whatever fits


def test_any_choice_fits_wastes_nothing_and_is_one_that_a_graph_can_have():
    draw, names = random.Random(0), list(upgrade_sizes(ONE_B))
    needs = {name: needed_first(ONE_B, name) for name in names}
    for _ in range(30):
        costs = {name: draw.randint(1, 100) for name in names}
        choice = dial.Dial(500, costs, {name: draw.random() for name in names}, needs)
        limit = draw.randint(500, choice.largest + 100)
        chosen = choice.best(limit)
        assert choice.size(chosen) <= limit
        for name in names:
            is_possible = needs[name] in (None, *chosen)
            assert is_possible or name not in chosen
            assert name in chosen or not is_possible or choice.size([*chosen, name]) > limit
    assert (needs["layers.3.attention.wqk"], needs["output.3"]) == (
        "layers.3.attention.wv",
        "output.2",
    )


def test_the_usual_8_bit_layers_are_few_and_in_the_outer_blocks_or_the_values():
    on_gpu, on_cpu = (usual_upgrades(ONE_B, on_gpu) for on_gpu in (True, False))
    assert {name.split(".")[1] for name in on_gpu} == {"0", "15"}
    assert all(name.endswith("wv") for name in set(on_cpu) - set(on_gpu))
    options = export.plan(ONE_B, "calibrated")
    for backend in BACKENDS:
        smallest = export.file_bytes(ONE_B, replace(options, upgrades=[]), backend)
        assert 1 < export.file_bytes(ONE_B, options, backend) / smallest < 1.06


def test_a_table_that_a_cpu_file_holds_once_counts_twice_in_its_memory():
    options, size = export.plan(ONE_B, "calibrated"), 700_000_000
    shared, separate = (
        run_bytes(shape, options, "xnnpack", size) for shape in (ONE_B, replace(ONE_B, tied=False))
    )
    assert shared - separate == pytest.approx(153e6, rel=0.01)  # seven sixths of 4-bit rows


def test_turning_the_dial_fills_the_size_with_less_error_and_no_new_calibration(notes, tmp_path):
    space, model, usual = notes.workspace, notes.model(), notes.programs()
    weights_before = [each.place for each in space.artifacts("weights")]
    schema = tmp_path / "schema.json"  # whose mask must fit too
    schema.write_text(json.dumps({"type": "boolean"}))
    passages = quality.read_passages(model)
    for program, json_schema in zip(usual, (schema, ""), strict=True):
        sizes = dial_of(notes, program)
        megabytes = (sizes.smallest + 0.8 * (sizes.largest - sizes.smallest)) / 1e6
        options = export.plan(
            model.shape,
            "calibrated",
            [program.backend],
            context_length=program.context_length,
            prefill_chunk=tiny.WIDTH,
            max_megabytes=megabytes,
            json_schema=json_schema,
        )
        weights = export.quantize(space, model, options)
        (larger,) = export.lower(space, model, weights, options, [program.backend])
        assert program.bytes < larger.bytes <= megabytes * 1e6
        before, after = (
            quality.score(space, model, each, passages)["kl"].mean() for each in (program, larger)
        )
        assert after < 0.6 * before
    assert [each.place for each in space.artifacts("weights")] == weights_before


def test_a_size_that_only_the_weights_rule_out_is_refused_before_any_export(notes):
    program, shape = notes.programs()[1], notes.model().shape
    least = dial_of(notes, program).smallest
    options = replace(program.options, upgrades=None, max_megabytes=(least - 1) / 1e6)
    path = notes.workspace.open(program.weights).folder / WEIGHTS_FILE
    with pytest.raises(CookbookError, match=f"needs {dial.megabytes_for(least):g} MB"):
        dial.choose(shape, options, "xnnpack", path, None)


def test_a_finished_file_that_is_too_large_is_refused(notes):
    program = notes.programs()[1]
    dial.require_kept_to(
        replace(program.options, max_megabytes=program.bytes / 1e6 + 1e-6), program.path
    )
    with pytest.raises(CookbookError, match="over max_megabytes"):
        smaller = replace(program.options, max_megabytes=(program.bytes - 1) / 1e6)
        weights = notes.workspace.open(program.weights)
        export.lower(notes.workspace, notes.model(), weights, smaller, [program.backend])


def test_the_curve_of_error_against_size_falls_for_each_back_end(notes):
    model = notes.model()
    curve = quality.by_size(notes.workspace, model, notes.programs(), quality.read_passages(model))
    assert set(curve["backend"]) == set(BACKENDS)
    for _, points in curve.groupby("backend"):
        assert points["megabytes"].is_monotonic_increasing
        assert points["share in 8 bits"].is_monotonic_increasing
        assert points["share in 8 bits"].iloc[-1] == 1
        assert points["kl"].is_monotonic_decreasing
        assert points["kl"].iloc[-1] < points["kl"].iloc[0] / 5


def test_the_curves_sizes_have_room_for_a_json_mask(notes, tmp_path):
    space, model = notes.workspace, notes.model()
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "string", "maxLength": 40}))
    masked = export.with_schema(space, notes.programs()[1], schema)
    curve = quality.by_size(space, model, [masked], quality.read_passages(model))
    options = replace(masked.options, upgrades=None, max_megabytes=curve["megabytes"].min())
    weights = space.open(masked.weights)
    (smallest,) = export.lower(space, model, weights, options, [masked.backend])
    assert smallest.bytes <= options.max_megabytes * 1e6
