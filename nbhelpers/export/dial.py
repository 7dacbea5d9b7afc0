"""`max_megabytes`: spend a file's spare bytes on 8 bits for the layers that lose most.

Calibration stored each layer's 8-bit forms and the error that they remove. So choosing is a
matter of sorting, and nothing is calibrated again.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from nbhelpers._core import CookbookError
from nbhelpers.backends import BACKENDS
from nbhelpers.export import sizes
from nbhelpers.export.options import Options
from nbhelpers.model.answer_mask import MaskTable
from nbhelpers.model.shape import Shape, parts_of
from nbhelpers.quantize.precision import (
    ERROR,
    TABLE,
    TO_EMBEDDING,
    needed_first,
    upgrade_sizes,
    usual_upgrades,
)


class Dial(NamedTuple):
    """The sizes that one back end's file can have, with given weights."""

    smallest: int  # in bytes, with no upgrade
    costs: dict[str, int]  # the bytes that each upgrade adds
    errors: dict[str, float]  # the nats of KL divergence that each is expected to remove
    needs: dict[str, str | None]  # the upgrade that each cannot go without

    @property
    def largest(self) -> int:
        """The size with 8 bits everywhere."""
        return self.size(list(self.costs))

    def size(self, upgrades: Sequence[str]) -> int:
        """The most bytes that a file with these upgrades can have."""
        return self.smallest + sum(self.costs[name] for name in upgrades)

    def best(self, limit: float) -> list[str]:
        """The upgrades that remove most error for each byte, as far as `limit` bytes allow."""
        chosen: list[str] = []
        while possible := self._possible_after(chosen, limit):
            chosen.append(max(possible, key=self._worth))
        return [name for name in self.costs if name in chosen]  # in the model's order

    def _possible_after(self, chosen: list[str], limit: float) -> list[str]:
        room = limit - self.size(chosen)
        has = set(chosen)
        fitting = [name for name, cost in self.costs.items() if name not in has and cost <= room]
        return [name for name in fitting if self.needs[name] is None or self.needs[name] in has]

    def _worth(self, name: str) -> float:
        return self.errors[name] / self.costs[name]


def read_dial(
    shape: Shape, options: Options, backend: str, weights_path: Path, mask: MaskTable | None = None
) -> Dial:
    """The dial of a file of quantized weights. It has no upgrades if they have no 8-bit forms."""
    with safe_open(weights_path, "numpy") as weights:
        keys = set(weights.keys())
        errors = {
            name: sum(float(weights.get_tensor(part + ERROR)) for part in parts_of(name))
            for name in upgrade_sizes(shape)
            if parts_of(name)[0] + ERROR in keys
        }
    shares_table = has_one_table(weights_path)
    costs = sizes.upgrade_bytes(shape, options, backend, shares_table)
    mask_bytes = sum(array.nbytes for array in mask or ())
    return Dial(
        smallest=_smallest(shape, options, backend, shares_table) + mask_bytes,
        costs={name: costs[name] for name in errors},
        errors=errors,
        needs={name: needed_first(shape, name) for name in errors},
    )


def has_one_table(weights_path: Path) -> bool:
    """Whether calibration had the embedding look its rows up in the output layer."""
    with safe_open(weights_path, "numpy") as weights:
        return f"{TO_EMBEDDING}.weight" in set(weights.keys())


def choose(
    shape: Shape, options: Options, backend: str, weights_path: Path, mask: MaskTable | None
) -> Options:
    """One back end's options, with the `upgrades` that its file gets from these weights.

    Options that already have them keep them.
    """
    options = options.for_backend(backend)
    if options.upgrades is not None:
        return options
    dial = read_dial(shape, options, backend, weights_path, mask)
    if not options.max_megabytes:
        usual = usual_upgrades(shape, BACKENDS[backend].on_gpu)
        return replace(options, upgrades=[name for name in usual if name in dial.costs])
    extras = ["its JSON mask"] if mask else []
    if shape.tied and TABLE in dial.costs:
        extras.append("the second embedding table that calibration kept")
    _require_at_least(options, {backend: dial.smallest}, extras)
    return replace(options, upgrades=dial.best(options.max_megabytes * 1e6))


def require_room(shape: Shape, options: Options, backends: Sequence[str]) -> None:
    """Refuse, before any calibration, a `max_megabytes` that some file cannot keep to."""
    if options.max_megabytes and backends:
        smallest = {name: _smallest(shape, options, name, shape.tied) for name in backends}
        _require_at_least(options, smallest)


def require_kept_to(options: Options, path: Path) -> None:
    """Refuse a finished file that is larger than was asked. The estimates should prevent it."""
    size = path.stat().st_size
    if options.max_megabytes and size > options.max_megabytes * 1e6:
        raise CookbookError(
            f"The file came to {size / 1e6:.2f} MB, over max_megabytes. Ask for a little less, "
            "and please report this."
        )


def megabytes_for(size: int) -> float:
    """The least `max_megabytes`, to two decimals, that has room for so many bytes."""
    return (size // 10_000 + 1) / 100


def _smallest(shape: Shape, options: Options, backend: str, shares_table: bool) -> int:
    plain = replace(options, upgrades=[])
    return sum(sizes.estimate_parts(shape, plain, backend, shares_table).values())


def _require_at_least(
    options: Options, smallest: dict[str, int], extras: Sequence[str] = ()
) -> None:
    backend = max(smallest, key=smallest.__getitem__)
    if options.max_megabytes * 1e6 < smallest[backend]:
        why = f", with {' and '.join(extras)}" if extras else ""
        raise CookbookError(
            f"max_megabytes is {options.max_megabytes:g}, but this model's smallest {backend} "
            f"file needs {megabytes_for(smallest[backend]):g} MB{why}. Give at least that, "
            "or 0 for the usual size."
        )
