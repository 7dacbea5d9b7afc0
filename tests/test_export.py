import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from executorch.backends.vulkan.patterns.weight_packing_utils import pack_4bit_weight_tensor
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.rope import Rope
from safetensors.torch import load_file
from support import run_cell
from vulkan_reference import VulkanProgram

from nbhelpers import export
from nbhelpers._core import upstream
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.upstream import use_threads
from nbhelpers.export import contents, recipes, sizes
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.export.foreign import check_foreign
from nbhelpers.export.graph import BLOCK_LINEARS
from nbhelpers.export.pte_file import PteFile
from nbhelpers.model.shape import KNOWN_SHAPES
from nbhelpers.model.transformer import rotary_angles
from nbhelpers.notes import Notes
from nbhelpers.quantize.precision import FREQUENT
from nbhelpers.quantize.weights import Quantized
from nbhelpers.run.check import FILLER
from nbhelpers.run.generate import Deployment
from nbhelpers.run.logits import Engine
from nbhelpers.run.runner import Runner
from nbhelpers.target import Host
from nbhelpers.workspace import Workspace

SMALL, ONE_B = (
    KNOWN_SHAPES["HuggingFaceTB/SmolLM2-135M-Instruct"],
    KNOWN_SHAPES["meta-llama/Llama-3.2-1B-Instruct"],
)


@pytest.fixture(scope="module")
def notes(complete, tmp_path_factory):
    return Notes(Workspace(shutil.copytree(complete, tmp_path_factory.mktemp("export") / "w")))


@pytest.fixture(scope="module")
def lean(notes):
    return {p.backend: export.with_recipe(notes.workspace, p, "lean") for p in notes.programs()}


@pytest.fixture(scope="module")
def tutorial(notes):
    return {p.backend: export.with_recipe(notes.workspace, p, "tutorial") for p in notes.programs()}


@pytest.fixture(scope="module")
def plain(notes, lean, tutorial, made_once):
    """What upstream's own command, as the notebook shows it, makes of the same model."""

    def build(folder):
        folder.mkdir()
        for backend, ours in {"vulkan": tutorial["vulkan"], "xnnpack": lean["xnnpack"]}.items():
            command = run_cell("export", "def upstream_command", json=json)["upstream_command"]
            _, *arguments = command(notes.model(), ours.options, backend)
            output = ["--output_name", folder / f"{backend}.pte"]
            subprocess.run([sys.executable, *arguments, *output], check=True, capture_output=True)

    return made_once("plain-exports", build)


@pytest.mark.parametrize("backend", ["vulkan", "xnnpack"])
def test_02s_yaml_for_export_llm_means_what_its_flags_for_export_llama_do(notes, backend):
    from executorch.examples.models.llama.export_llama_lib import build_args_parser
    from executorch.extension.llm.export.config.llm_config import LlmConfig
    from omegaconf import OmegaConf

    given = (notes.model(), notes.programs()[0].options, backend)
    command = run_cell("export", "def upstream_command", json=json)["upstream_command"](*given)
    config = run_cell("export", "def upstream_config", json=json, os=os)["upstream_config"](*given)
    flags = [os.path.relpath(word) if isinstance(word, Path) else word for word in command[3:]]
    from_flags = LlmConfig.from_args(build_args_parser().parse_args(flags))
    from_yaml = OmegaConf.to_object(OmegaConf.merge(LlmConfig, config))
    for section in ("base", "model", "quantization", "export"):
        assert getattr(from_yaml, section) == getattr(from_flags, section)
    assert from_yaml.backend.vulkan == from_flags.backend.vulkan
    assert from_yaml.backend.xnnpack == from_flags.backend.xnnpack


def vulkan_calls(path):
    """Each GPU operator, with its arguments' sources, sizes, layouts and constants."""
    pte = upstream.read_pte(path)
    (graph,) = contents.vulkan_graphs(pte, pte.program.execution_plan[0])
    numbers, same_as = {}, {}

    def describe(index):
        value = graph.values[index].value
        kind = type(value).__name__
        if kind == "ValueList":
            return [describe(item) for item in value.items]
        if kind not in ("VkTensor", "SymInt"):
            return vars(value)
        number = numbers.setdefault(same_as.get(index, index), len(numbers))
        if kind == "SymInt":
            return number
        key = graph.constants[value.constant_id].named_key if value.constant_id >= 0 else None
        return number, value.dims, value.datatype, value.storage_type, value.memory_layout, key

    calls = []
    for call in graph.chain:
        first, last = (graph.values[index].value for index in (call.args[0], call.args[-1]))
        if call.name == "aten.view_copy.default" and first.dims == last.dims:
            same_as[call.args[-1]] = call.args[0]  # upstream has a copy that does nothing
        else:
            calls.append((call.name, [describe(index) for index in call.args]))
    return calls


def logits(path):
    """After prompts of one token, part of a chunk and several chunks, up to the last position."""
    use_threads(1)
    engine = Engine(str(path))
    tokens = torch.randint(384, (257,), generator=torch.Generator().manual_seed(0)).tolist()
    cuts = [(1, 9), (7, 15), (tiny.WIDTH + 1, tiny.WIDTH + 9), (150, 158), (249, 257)]
    return torch.stack(
        [step.clone() for a, b in cuts for step in engine.follow(tokens[:a], tokens[a:b])]
    )


def test_the_exact_cpu_graph_gives_the_plain_exporters_logits_bit_for_bit(lean, plain):
    assert torch.equal(logits(lean["xnnpack"].path), logits(plain / "xnnpack.pte"))


def test_the_tuned_cpu_graph_gives_the_plain_exporters_logits_but_for_rounding(notes, lean, plain):
    facts, space = lean["xnnpack"].artifact.facts, notes.workspace
    options = replace(recipes.Options(**facts["options"]), cpu_graph="tuned")
    (tuned,) = export.lower(
        space, notes.model(), space.open(facts["weights"]), options, ["xnnpack"]
    )
    errors = (logits(tuned.path) - logits(plain / "xnnpack.pte")).abs().amax(-1)
    # Now and then, a sum in another order moves an 8-bit input to the next integer.
    assert errors.median() < 1e-4 and errors.max() < 0.3


def test_the_default_cpu_file_leaves_only_its_caches_outside_the_delegate(notes):
    program = notes.programs()[-1]
    outside, blocks = program.contents["cpu_operators"], notes.model().shape.n_layers
    assert outside["llama::update_cache.out"] == 2 * blocks + 2
    assert outside["llama::custom_sdpa.out"] == blocks  # this shape decodes in place
    assert outside["aten::add.out"] == 2  # the prompt cache's, of positions
    assert not re.search(r"aten::(bmm|_softmax|mean|mul|permute)", " ".join(outside))


def test_attention_scores_that_would_be_huge_get_the_graph_that_never_holds_them():
    graphs = [export.plan(ONE_B, "calibrated", context_length=n).cpu_graph for n in (4096, 8192)]
    assert graphs == ["tuned", "exact"]


def test_the_tutorials_vulkan_file_is_the_plain_exporters_graph_and_constants(tutorial, plain):
    ours = vulkan_calls(tutorial["vulkan"].path)
    assert len(ours) > 50
    assert ours == vulkan_calls(plain / "vulkan.pte")


def test_both_files_hold_the_calibrated_integers_and_scales_unchanged(notes):
    vulkan, xnnpack = notes.programs()
    assert vulkan.artifact.facts["weights"] == xnnpack.artifact.facts["weights"]
    stored = load_file(notes.workspace.root / vulkan.artifact.facts["weights"] / WEIGHTS_FILE)
    gpu, cpu = (
        {bytes(data) for data in upstream.read_pte(p.path).named_data.values()}
        for p in (vulkan, xnnpack)
    )

    def raw(tensor):
        return tensor.contiguous().view(torch.uint8).numpy().tobytes()

    assert xnnpack.options.upgrades == ["layers.1.attention.wv"] and not vulkan.options.upgrades
    in_8_bits = Quantized.load(stored, "layers.1.attention.wv.int8")
    assert {raw(in_8_bits.integers), raw(in_8_bits.scales)} <= cpu
    for part in ("weight", "scales"):
        assert raw(stored[f"tok_embeddings.{part}"]) in xnnpack.path.read_bytes()

    # Both files stack a block's query, key and value layers, where those have the same bits.
    in_blocks = [f"layers.{layer}.{name}" for layer in range(2) for name in BLOCK_LINEARS]
    frequent = Quantized.load(stored, FREQUENT, slice(notes.model().shape.frequent_tokens))
    for name in [*in_blocks, "output", FREQUENT]:
        layer = frequent.padded(1, at_least=1) if name == FREQUENT else Quantized.load(stored, name)
        tiled = layer.padded(8)
        assert {raw(pack_4bit_weight_tensor(tiled.integers)), raw(tiled.scales.T)} <= gpu
        assert torch.equal(layer.scales.bfloat16().float(), layer.scales)
        if name == "layers.1.attention.wqkv":
            layer = Quantized.load(stored, "layers.1.attention.wqk")
        nibbles = (layer.integers + 8).to(torch.uint8)
        for part in (nibbles[:, 0::2] | nibbles[:, 1::2] << 4, layer.scales.bfloat16()):
            assert any(raw(part) in data for data in cpu)


def test_every_vulkan_file_is_one_partition_with_only_the_prompt_cache_outside(
    notes, lean, tutorial
):
    plain = tutorial["vulkan"]
    assert (plain.contents["partitions"], plain.contents["cpu_operators"]) == (1, {})
    assert not plain.has_prompt_cache
    for program in (notes.programs()[0], lean["vulkan"]):
        assert program.contents["partitions"] == 1 and program.has_prompt_cache
        assert not program.has_recurrent_state
        method = upstream.read_pte(program.path).program.execution_plan[0]
        tensors = [each.val for each in method.values if hasattr(each.val, "scalar_type")]
        floats = [each.sizes for each in tensors if each.scalar_type.name == "FLOAT"]
        assert floats == [[1, 384]]  # the logits


def test_the_default_vulkan_file_gives_the_known_answers_in_pytorch(notes):
    program, tokenizer = VulkanProgram(notes.programs()[0].path), notes.model().tokenizer
    for question in (tiny.QUESTION, f"{tiny.SPLIT_QUESTION}\n\n{FILLER}"):
        prompt = tokenizer.encode(tokenizer.chat_prompt(question))
        answer = tokenizer.encode(tiny.KNOWN[question.partition("\n")[0]] + "<|end|>")
        assert [int(step.argmax()) for step in program.follow(prompt, answer)] == answer


def test_a_file_declares_what_it_takes_and_the_models_own_ids(notes):
    for program in notes.programs():
        metadata = program.contents["metadata"]
        assert metadata["get_max_seq_len"] == program.contents["tokens_per_call"] == tiny.WIDTH
        assert (metadata["get_bos_id"], metadata["get_eos_ids"]) == (0, [1])
    table = program.contents["bytes"][sizes.TABLE]
    assert table == pytest.approx(384 * tiny.WIDTH * (0.5 + 4 / 32), abs=64)


@pytest.mark.parametrize(("quantization", "backend"), [("8da8w", "xnnpack"), ("4w", "vulkan")])
def test_the_other_modes_are_delegated_too(notes, quantization, backend):
    model, space = notes.model(), notes.workspace
    lengths = {"context_length": 256, "prefill_chunk": tiny.WIDTH}
    options = export.plan(model.shape, "lean", [backend], quantization, **lengths)
    (program,) = export.lower(
        space, model, export.quantize(space, model, options), options, [backend]
    )
    if backend == "vulkan":
        assert program.contents["gpu_operators"]["et_vk.linear_q4gsw.default"] == 11
        assert export.control_for(space, program).artifact.reused
    else:
        deployment = replace(notes.deployments(cpu_threads=1)[0], program=program)
        run = deployment.generate(model.tokenizer.chat_prompt(tiny.QUESTION), max_new_tokens=20)
        assert run.text == tiny.ANSWER


def test_a_foreign_file_is_limited_to_the_prompts_that_it_gets_right(notes, plain, tiny_model):
    program = export.adopt(
        notes.workspace, str(plain / "xnnpack.pte"), str(tiny_model / "tokenizer.json")
    )
    assert program.contents["metadata"]["get_max_seq_len"] == tiny.WIDTH + 1  # upstream's fault
    assert program.max_prompt_tokens == tiny.WIDTH
    with pytest.raises(CookbookError, match=f"this program takes {tiny.WIDTH}"):
        program.count_prompt("word " * 40)


@pytest.mark.parametrize(
    ("shaders", "limit"), [(b"view_buffer", tiny.WIDTH), (b"unfold_copy_buffer", 255)]
)
def test_only_a_runner_from_before_1_5_is_limited_to_the_models_width(notes, shaders, limit):
    def build(folder):
        (folder / "llama_main").write_bytes(shaders)
        return {"backends": ["vulkan"], "binary": {"features": []}}

    runner = Runner(notes.workspace.make("runners", "some", {"limit": limit}, build))
    program = notes.programs()[0]
    assert program.contents["narrowest_gpu_layer"] == tiny.WIDTH
    program.contents["tokens_per_call"] = program.contents["metadata"]["get_max_seq_len"] = 200
    deployment = Deployment(notes.workspace, Host(), runner, replace(program))
    assert deployment.max_prompt_tokens == limit
    if limit < 255:
        with pytest.raises(CookbookError, match=f"before ExecuTorch 1.5.*beyond {limit}"):
            deployment.generate("word " * 40)


def test_a_foreign_file_with_another_tokenizer_or_cut_short_is_refused(
    notes, lean, tiny_model, tmp_path
):
    other = tiny.make_tokenizer()
    other.add_tokens(["extra"])
    other.save_pretrained(tmp_path)
    with pytest.raises(CookbookError, match="Another model's tokenizer"):
        export.adopt(notes.workspace, str(lean["xnnpack"].path), str(tmp_path / "tokenizer.json"))
    (tmp_path / "cut.pte").write_bytes(lean["xnnpack"].path.read_bytes()[:-3000])
    with pytest.raises(CookbookError, match="not a whole"):
        export.adopt(notes.workspace, str(tmp_path / "cut.pte"), str(tiny_model / "tokenizer.json"))


def test_a_tuned_gpu_chunk_is_within_the_limits_of_every_runtime_and_driver():
    for shape, context in itertools.product(KNOWN_SHAPES.values(), (128, 2048, 8192)):
        chunk = export.plan(shape, "calibrated", context_length=context).chunk("vulkan")
        assert chunk < context and 4 * shape.n_heads * chunk * context < 2**27
        assert chunk <= shape.dim  # or 1.4.1 gives garbage
        assert chunk * shape.hidden_dim / 64 <= 65_535  # Adreno's work groups
        halved = export.plan(shape, "calibrated", context_length=context, fp16=True)
        assert halved.chunk("vulkan") <= shape.dim / 2
    assert [export.plan(shape, "lean").chunk("vulkan") for shape in (SMALL, ONE_B)] == [576, 480]
    assert [export.plan(s, "tutorial").chunk("vulkan") for s in (SMALL, ONE_B)] == [576, 2047]


def test_the_context_is_no_longer_than_the_model_is_made_for():
    short = replace(SMALL, max_context=512)
    assert export.plan(short, "lean").context_length == 512
    with pytest.raises(CookbookError, match="to 512, the most that this model is made for"):
        export.plan(short, "lean", context_length=513)


def test_a_variant_keeps_the_chosen_sizes_and_changes_the_rest():
    chosen = export.plan(SMALL, "tutorial", group_size=32, context_length=4096)
    options = recipes.plan_variant(SMALL, chosen, "vulkan", "calibrated 4w fp16")
    kept = {"group_size": 32, "context_length": 4096}
    assert options == export.plan(SMALL, "calibrated", quantization="4w", fp16=True, **kept)
    forgetful = export.plan(SMALL, "calibrated", prompt_cache=False)
    assert not recipes.plan_variant(SMALL, forgetful, "xnnpack", "lean int8").prompt_cache


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 128}, "Valid: 32, 64, 96, 192"),
        ({"prefill_chunk": 2048}, "from 4 to 2047"),
        ({"group_size": 96, "backends": ["vulkan"]}, "Use 32, 64 or 128"),
        ({"group_size": 192, "backends": ["xnnpack", "vulkan"]}, "Use 32, 64 or 128"),
        ({"kv_cache": "int8", "backends": ["vulkan"]}, "only the CPU's file"),
        ({"kv_cache": "int4"}, "Valid: float32, int8"),
        ({"fp16": True}, "rotated weights"),
        ({"backends": ["vulcan"]}, "Did you mean 'vulkan'"),
        ({"quantization": "4w", "backends": ["xnnpack"]}, "no kernel"),
        ({"quantization": "8da8w", "group_size": 64}, "each row"),
    ],
)
def test_options_that_would_go_silently_wrong_are_refused(options, message):
    with pytest.raises(CookbookError, match=message):
        export.plan(SMALL, "lean", **options)


def test_the_size_estimate_matches_upstreams_file_of_1b():
    estimate = sizes.file_bytes(ONE_B, export.plan(ONE_B, "tutorial"), "vulkan")
    assert estimate == pytest.approx(1_828_471_424, rel=0.005)


def test_a_group_size_that_garbles_is_refused_where_the_back_end_is_named_late(notes):
    model, program = notes.model(), notes.programs()[0]
    options = replace(program.options, group_size=96)
    with pytest.raises(CookbookError, match="Use 32, 64 or 128"):
        export.lower(notes.workspace, model, None, options, ["vulkan"])
    assert program.contents["gpu_group_sizes"] == [64]
    with pytest.raises(CookbookError, match="has groups of 256"):
        check_foreign("a.pte", program.contents | {"gpu_group_sizes": [256]}, model.tokenizer)


@pytest.mark.parametrize(
    ("found", "limit"),
    [
        ({"tokens_per_call": 64}, 255),
        ({"tokens_per_call": 64, "forces_fp16": True}, 32),
        ({"tokens_per_call": 64, "widest_gpu_layer": 2**16}, 63),
    ],
    ids=str,
)
def test_an_older_runtimes_limit_counts_fp16_and_adrenos_work_groups(notes, found, limit):
    program = notes.programs()[0]
    assert program.contents["widest_gpu_layer"] == 128  # the output layer sees one token
    file = PteFile(program.path, program.contents | found)
    assert file.max_prompt_tokens_before_1_5 == limit


def test_the_memory_estimate_counts_the_attention_buffers_the_types_and_the_real_file():
    options = export.plan(ONE_B, "calibrated")
    scores, cache = 2 * 32 * 480 * 2048 * 4, 2 * 16 * 2048 * 512 * 4
    whole = sizes.run_bytes(ONE_B, options, "vulkan", size=10**9)
    assert whole > 10**9 + cache + scores
    assert sizes.run_bytes(ONE_B, options, "vulkan", size=2 * 10**9) == whole + 10**9
    halved = sizes.run_bytes(ONE_B, replace(options, fp16=True), "vulkan", size=10**9)
    assert whole - halved > (cache + scores) / 2
    assert sizes.kv_cache_bytes(ONE_B, replace(options, kv_cache="int8"), "xnnpack") < 0.3 * cache


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 16.0,
            "low_freq_factor": 2.0,
            "high_freq_factor": 16.0,
            "original_max_position_embeddings": 16384,
        },
    ],
    ids=["linear", "llama3"],
)
def test_upstream_turns_by_our_angles_when_given_upstream_params(scaling):
    shape = replace(SMALL, rope_scaling=scaling)
    assert shape.fits_upstream
    rope = Rope(ModelArgs(**shape.upstream_params(), max_context_len=512, max_seq_len=512))
    torch.testing.assert_close(
        rope.freqs_sin[:512], rotary_angles(shape, 512).sin(), atol=1e-4, rtol=0
    )
