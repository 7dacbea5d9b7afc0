"""What decides a model's quantized weights. It needs no torch."""

from typing import NamedTuple


class Settings(NamedTuple):
    """Two exports that share these, and a calibration text, share their weights."""

    bits: int
    group_size: int  # 0 is one scale for each row
    embedding_group_size: int | None  # None leaves the table in floats
    rounding: str  # "nearest" or "gptq"
