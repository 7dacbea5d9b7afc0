"""What a model's card says of where it came from."""

from pathlib import Path
from typing import NamedTuple

import huggingface_hub  # which imports its functions only when they are used
import yaml

from nbhelpers._core import Json
from nbhelpers.model import files, hub


class Origin(NamedTuple):
    """The Hub id of the model, or of the one that it was tuned from, and its licence's name."""

    base_model: str | None = None
    licence: str | None = None


def origin_of(folder: Path, hub_id: str | None = None) -> Origin:
    """From the card in `folder`. `hub_id` is the name under which the folder was downloaded."""
    card = _read(folder / files.CARD)
    licence = card.get("license_name") or card.get("license")
    return Origin(hub_id or _tuned_from(card), str(licence) if licence else None)


def origin_by_name(name_or_path: str) -> Origin:
    """For a model in memory, from the name that it was loaded by."""
    if hub.is_hub_id(name_or_path):
        card = hub.download_card(name_or_path)
        return origin_of(card.parent, name_or_path) if card else Origin(name_or_path)
    return origin_of(Path(name_or_path)) if name_or_path else Origin()


def _read(path: Path) -> Json:
    try:
        return huggingface_hub.metadata_load(path) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def _tuned_from(card: Json) -> str | None:
    named = card.get("base_model")
    if isinstance(named, list) and len(named) == 1:
        named = named[0]
    return named if isinstance(named, str) and hub.is_hub_id(named) else None
