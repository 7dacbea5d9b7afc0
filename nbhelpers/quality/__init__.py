"""What quantization costs: how far a program's predictions are from the float model's."""

from nbhelpers.quality.passages import SHIPPED_TEXT, read_passages
from nbhelpers.quality.scores import by_layer, score, standard_kl, summarize
