"""The record of everything that decides an export. `recipes.plan` makes it."""

from dataclasses import dataclass, replace

from nbhelpers.backends import BACKENDS
from nbhelpers.quantize.precision import Precision
from nbhelpers.quantize.settings import Settings

USUAL_QUANTIZATION = "8da4w"


@dataclass(frozen=True)
class Options:
    """Everything that decides an export, as `plan` fits it to one model."""

    recipe: str
    quantization: str
    group_size: int  # 0 is one scale for each row
    context_length: int
    rounding: str
    embedding_group_size: int | None
    cpu_graph: str
    prefill_chunk: int  # on the CPU
    gpu_prefill_chunk: int
    gpu_graph: str
    fp16: bool
    prompt_cache: bool
    kv_cache: str
    json_schema: str  # as JSON text, or empty
    max_megabytes: float  # 0 takes the recipe's own size
    upgrades: list[str] | None  # the layers with 8 bits; None until `dial.choose` has seen weights

    @property
    def bits(self) -> int:
        """The size of a linear layer's weight."""
        return 8 if self.quantization == "8da8w" else 4

    @property
    def rounds_inputs(self) -> bool:
        """Whether a linear layer rounds its inputs to 8 bits at run time."""
        return self.quantization.startswith("8da")

    @property
    def is_calibrated(self) -> bool:
        """Whether the weights are rotated, and fitted to a text."""
        return self.rounding == "gptq"

    @property
    def weight_settings(self) -> Settings:
        """The options that decide the quantized weights."""
        return Settings(self.bits, self.group_size, self.embedding_group_size, self.rounding)

    @property
    def variant(self) -> str:
        """The recipe, followed by whatever is not as usual, as in `calibrated 4w fp16`."""
        words = [self.recipe]
        if self.quantization != USUAL_QUANTIZATION:
            words.append(self.quantization)
        if self.fp16:
            words.append("fp16")
        if self.kv_cache == "int8":
            words.append("int8")
        return " ".join(words)

    def chunk(self, backend: str) -> int:
        """The most tokens that one call of that back end's file takes."""
        return self.gpu_prefill_chunk if BACKENDS[backend].on_gpu else self.prefill_chunk

    def precision(self, backend: str) -> Precision:
        """What decides the weights that this back end's file takes."""
        return Precision(BACKENDS[backend].on_gpu, tuple(self.upgrades or ()))

    def for_backend(self, backend: str) -> "Options":
        """These options, without those that change only the other kind of back end's file."""
        if BACKENDS[backend].on_gpu:
            return replace(self, kv_cache="float32")
        return replace(self, fp16=False)
