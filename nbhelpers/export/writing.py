"""Write a `.pte` the quickest way: fill an earlier export's template, or trace. Runs in a worker.

Two fine-tunes of one shape give files that differ only in their weights. Filling a template gives
the same bytes as tracing, without the compiler. That holds while a graph reads its weights only as
registered tensors, or keeps what it works out from them in a module's plain attributes.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from nbhelpers._core import advance
from nbhelpers.export import template
from nbhelpers.export.constants import LARGEST_SCALAR, Constant, constants_of
from nbhelpers.export.dial import require_kept_to
from nbhelpers.export.graph import Graph
from nbhelpers.export.modules import Metadata, graph_for, is_upstreams_llama, metadata_for, wrapped
from nbhelpers.export.options import Options
from nbhelpers.export.pte_file import Contents
from nbhelpers.export.recipes import require_supported
from nbhelpers.model.answer_mask import MaskTable
from nbhelpers.model.shape import Shape

TOOLS = ("executorch", "torch", "torchao", "flatbuffers")
PACKAGE = Path(__file__).parents[1]
# The parts of this package whose code decides a file.
SOURCES = ("backends.py", "_core/*.py", "export/*.py", "model/*.py", "quantize/*.py")


@torch.no_grad()
def write_program(
    shape: Shape,
    options: Options,
    backend: str,
    weights_path: Path,
    token_metadata: Metadata,
    path: Path,
    mask: MaskTable | None = None,
    templates: Path | None = None,
) -> Contents:
    """Do what `lowering.write_pte` does, but trace only if no earlier export left a template.

    `templates` is their folder. With none, it is `$NBHELPERS_TEMPLATES`, or in the user's cache.
    A file over the options' `max_megabytes` is refused.
    """

    def trace() -> Contents:
        from nbhelpers.export.lowering import write_pte

        return write_pte(shape, options, backend, weights_path, token_metadata, path, mask)

    if is_upstreams_llama(options, backend):  # whose weights upstream's passes rearrange
        return trace()

    require_supported(options, backend)
    advance(0.02, "packing the weights")
    graph = graph_for(shape, load_file(weights_path), options, backend)
    model = wrapped(graph, options, options.chunk(backend), mask)
    metadata = metadata_for(shape, options, backend, token_metadata)
    constants = constants_of(model, graph, backend)
    key = _key(graph, model, metadata, constants)
    template_path = (templates or _users_templates()) / f"{backend}-{key}.gz"

    earlier = template.load(template_path)
    if earlier and earlier.fits(constants):
        advance(0.7, "filling an earlier export's template")
        earlier.fill(constants, path)
        contents = earlier.contents
    else:
        hashes = {name: constant.sha256 for name, constant in constants.items()}
        del graph, model, constants  # tracing needs that memory
        contents = trace()
        _keep(template.cut_out(path, hashes, contents), template_path)
    require_kept_to(options, path)
    return contents


def _users_templates() -> Path:
    if chosen := os.environ.get("NBHELPERS_TEMPLATES"):
        return Path(chosen)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "nbhelpers", "templates")


def _keep(made: template.Template | None, path: Path) -> None:
    """Without a template the next export is only slower, so this one does not fail."""
    if made is None:
        print("No template was kept: the file holds data that is none of the graph's constants.")
        return
    try:
        made.save(path)
    except OSError as error:
        print(f"No template was kept: {error}")


def _key(
    graph: Graph, model: nn.Module, metadata: Metadata, constants: Mapping[str, Constant]
) -> str:
    """A hash of all that decides a file, but for the values that a template has holes for."""
    sources = sorted(path for pattern in SOURCES for path in PACKAGE.glob(pattern))
    decisive = {
        "tools": [version(tool) for tool in TOOLS],
        "code": [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources],
        "shape": asdict(graph.shape),
        "options": asdict(graph.options),
        "metadata": metadata,
        "weights": {name: f"{t.dtype} {t.shape}" for name, t in sorted(graph.weights.items())},
        "attributes": [_plain_attributes(module) for module in model.modules()],
        "constants": {name: _outline(constant) for name, constant in constants.items()},
    }
    return hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:32]


def _plain_attributes(module: nn.Module) -> dict[str, object]:
    """The tracer writes these into the graph."""
    attributes = vars(module).items()
    return {name: value for name, value in attributes if isinstance(value, int | float | str)}


def _outline(constant: Constant) -> tuple[str, list[int], str]:
    # A structural constant is a scalar or all zeros, so its first bytes tell all of it.
    value = "weights" if constant.sha256 else constant.data[:LARGEST_SCALAR].hex()
    return constant.dtype, constant.shape, value
