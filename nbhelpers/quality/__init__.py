"""What quantization costs: how far a program's predictions are from the float model's."""

from nbhelpers.quality.scores import (
    SHIPPED_TEXT,
    Passages,
    answers,
    by_layer,
    read_passages,
    score,
    standard_kl,
    summarize,
)

__all__ = [
    "SHIPPED_TEXT",
    "Passages",
    "answers",
    "by_layer",
    "read_passages",
    "score",
    "standard_kl",
    "summarize",
]
