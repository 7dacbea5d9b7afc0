"""`export_model`: from a model to a bundle for an app, with no workspace and no notebook.

It calls the functions that notebooks 01, 02 and 09 call, and keeps only the graphs' templates
between calls. Imports wait for the call, so that `import nbhelpers` stays quick.
"""

import json
import tempfile
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from nbhelpers._core import Json, showing_progress

if TYPE_CHECKING:
    from nbhelpers.export import Options
    from nbhelpers.model import Shape, Tokenizer
    from nbhelpers.model.answer_mask import MaskTable
    from nbhelpers.model.chats import Text
    from nbhelpers.ship import Bundle, ProgramFile

OPTIONS = (
    "quantization",
    "fp16",
    "group_size",
    "context_length",
    "prefill_chunk",
    "prompt_cache",
    "kv_cache",
    "max_megabytes",
)


def export_model(
    model: Any,
    tokenizer: Any,
    folder: str | Path,
    *,
    recipe: str = "calibrated",
    backends: Sequence[str] = ("vulkan", "xnnpack"),
    calibration_text: str | Path | Iterable[Any] = "",
    system_prompt: str = "",
    prompt: str = "",
    json_schema: str | Path | Json = "",
    thinking: bool = False,
    base_model: str = "",
    chat_template: str | Path = "",
    **options: Any,
) -> "Bundle":
    """Write `vulkan.pte`, `xnnpack.pte` and the rest of a bundle to `folder`, and return it.

    `model` is a `transformers` or `peft` model on any device, which is left as it is, or a Hub id
    or a folder. So is `tokenizer`. `calibration_text` is a file of text or chats, or a list of
    chats. `json_schema` is a file, or the parsed schema. `options` are the rest of notebook 02's:
    `quantization`, `fp16`, `group_size`, `context_length`, `prefill_chunk`, `prompt_cache`,
    `kv_cache` and `max_megabytes`, a size that each file may grow to for less error.

    The CPU file must answer a chat rightly before the folder takes its name. It is asked
    `prompt`, or else the chats' first question, and the bundle's README quotes that. Nothing here
    can run the GPU file, so the bundle calls that one `unchecked`.

    Each traced graph is kept, without its weights, in `~/.cache/nbhelpers/templates` or in
    `$NBHELPERS_TEMPLATES`. So the next fine-tune of the same shape and options is not traced
    again. Every call calibrates.
    """
    from nbhelpers import export, ship
    from nbhelpers.backends import XNNPACK
    from nbhelpers.export import dial, sizes
    from nbhelpers.export.recipes import require_calibration
    from nbhelpers.model import load_model, load_tokenizer
    from nbhelpers.model.answer_mask import mask_table
    from nbhelpers.model.feature import Feature
    from nbhelpers.model.json_schema import read_schema
    from nbhelpers.quantize.checkpoint import write_quantized
    from nbhelpers.run.verdicts import Computation, judge_answers
    from nbhelpers.workspace import TOOLS, require_disk, tool_versions

    backends, options = _checked(recipe, backends, options)
    ship.require_free(folder)
    text = _text_or_chats(calibration_text)
    chats = text if isinstance(text, list) else []
    schema = None
    if json_schema != "":  # read once, and before the model
        schema = json_schema = json.loads(read_schema(json_schema))
    with showing_progress("Converting"):
        floats = load_model(model, base_model)
    shape = floats.shape
    planned = export.plan(shape, recipe, backends, json_schema=json_schema, **options)
    if text is not None:
        require_calibration(planned)

    with tempfile.TemporaryDirectory(prefix="nbhelpers-") as temporary:
        scratch = Path(temporary)
        files_bytes = sum(export.file_bytes(shape, planned, name) for name in backends)
        needed = sizes.weights_bytes(shape, planned) + files_bytes
        require_disk(scratch, needed, "Exporting, in the folder that TMPDIR names,")
        tokens = load_tokenizer(
            tokenizer,
            scratch / "tokenizer",
            rows=shape.vocab_size,
            thinking=thinking,
            chat_template=chat_template,
            stop_ids=floats.stop_ids,
            base_model=base_model,
        )
        feature = Feature.of(chats, system_prompt, tokens, planned.context_length)
        table = mask_table(planned.json_schema, tokens, shape.vocab_size)
        weights = scratch / "quantized.safetensors"
        with showing_progress("Quantizing"):
            write_quantized(shape, floats.weights, tokens, planned.weight_settings, text, weights)
        floats.weights.clear()  # each export needs that memory

        chosen = {name: dial.choose(shape, planned, name, weights, table) for name in backends}
        contents = ship.Contents(
            name=floats.name,
            tokenizer=tokens,
            programs=_write_files(shape, chosen, weights, tokens, table),
            base_model=floats.base_model,
            licence=floats.licence,
            versions=tool_versions(*TOOLS),
            system_prompt=feature.system_prompt,
            json_schema=schema,
            chats=feature.chats,
        )
        on_the_cpu = Computation.of(chosen.get(XNNPACK.name, planned), XNNPACK.name)
        judge = partial(judge_answers, shape, weights, tokens, on_the_cpu)
        trial = ship.Trial.of(feature, "export_model", prompt, has_schema=schema is not None)
        with showing_progress("Checking the bundle"):
            return ship.write_bundle(folder, contents, judge, trial)


def _checked(recipe: str, backends: Sequence[str], options: Json) -> tuple[list[str], Json]:
    """`backends` and `options`, converted and checked as notebook 02's parameters are."""
    from nbhelpers import parameters

    given = {"recipe": recipe, "backends": backends, **options}
    if not isinstance(backends, str):
        given["backends"] = list(backends)
    converted = parameters.convert(given, ["recipe", "backends", *OPTIONS])
    return converted["backends"], {name: converted[name] for name in options}


def _text_or_chats(given: str | Path | Iterable[Any]) -> "Text | None":
    from nbhelpers.model import chats

    if not isinstance(given, str | Path):
        return chats.from_list(given)
    return chats.read_text_or_chats(given) if given else None


def _write_files(
    shape: "Shape",
    options: "dict[str, Options]",
    weights: Path,
    tokenizer: "Tokenizer",
    mask: "MaskTable | None",
) -> "list[ProgramFile]":
    """A `.pte` for each back end, beside `weights`. Each is made in a process of its own."""
    from nbhelpers._core import worker
    from nbhelpers.export import sizes
    from nbhelpers.export.pte_file import Contents, PteFile
    from nbhelpers.export.side_by_side import ONE_THREAD, for_each_backend
    from nbhelpers.ship import ProgramFile

    metadata = tokenizer.metadata

    def write_one(backend: str, stop: threading.Event) -> ProgramFile:
        own_options = options[backend]
        path = weights.with_name(f"{backend}.pte")

        def job() -> Json:
            from nbhelpers.export.writing import write_program

            return dict(write_program(shape, own_options, backend, weights, metadata, path, mask))

        # Outside the temporary folder, so that it is still there if an error points to it.
        log = Path(tempfile.mkdtemp(prefix="nbhelpers-"), f"{backend}.log")
        contents = worker.call(f"Exporting for {backend}", job, log, env=ONE_THREAD, stop=stop)
        log.unlink()
        log.parent.rmdir()
        memory = sizes.run_bytes(shape, own_options, backend, path.stat().st_size)
        file = PteFile(path, cast(Contents, contents))
        described = ProgramFile.of(file, backend, own_options.variant, memory)
        return replace(described, layers_in_8_bits=own_options.upgrades or ())

    bytes_each = max(sizes.export_bytes(shape, each) for each in options.values())
    return for_each_backend(write_one, list(options), bytes_each)
