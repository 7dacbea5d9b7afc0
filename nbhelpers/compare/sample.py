"""What a stored sample may hold. Fields that are not named here are kept, and never computed on."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field

from nbhelpers._core import Json
from nbhelpers.backends import BACKENDS
from nbhelpers.target import HOST, public_name
from nbhelpers.workspace import safe_name

FORMAT = 1
Amount = Annotated[float, Field(ge=0, le=1e15)]
Count = Annotated[Amount, Field(multiple_of=1)]  # pandas saves 16 as 16.0
# Arm's GPUs. A process's RSS is known to count their memory, and to leave out an Adreno's.
GPUS_IN_RSS = "Mali|Immortalis"
# The back ends of other servers, whose `target` is an endpoint and not a phone.
OTHER_SERVERS = ("vLLM", "API")
# How an error about a target goes on to name the phones that are connected.
OTHER_PHONES = r" (Did you mean '|Valid: |Give one as the target: ).*"


def worst_check(checks: Iterable[str]) -> str:
    """The verdict on several answers together."""
    return min(checks, key=["failed", "unchecked", "passed"].index, default="unchecked")


class Figures(BaseModel):
    """A sample's numbers. Any of them may be unknown."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # The file
    group_size: Count | None = None
    context_length: Count | None = None
    prefill_chunk: Count | None = None
    program_bytes: Count | None = None
    weight_bytes: Count | None = None
    kl: float | None = None  # on the shipped text

    # The user's own requests, which the file answered once in this measurement
    requests: Count | None = None
    requests_calibrated_on: Count | None = None
    exact_match: Amount | None = None
    valid_json: Amount | None = None
    own_metric: float | None = None
    request_seconds: Amount | None = None
    request_first_token_seconds: Amount | None = None

    # The settings
    cpu_threads: Count | None = None
    concurrency: Count | None = None
    prompt_length: Count | None = None
    generation_length: Count | None = None
    repeat: Count | None = None

    # What was measured
    prefill_tokens_per_second: Amount | None = None
    decode_tokens_per_second: Amount | None = None
    prefill_seconds: Amount | None = None
    decode_seconds: Amount | None = None
    time_to_first_token_seconds: Amount | None = None
    peak_rss_mib: Amount | None = None


class Sample(Figures):
    """One line of `results.jsonl`: one timed run, with where it came from."""

    format: int
    id: str
    time: str | None = None
    measurement_id: str | None = None
    participant: str | None = None
    merged: bool | None = None  # it was taken in another workspace

    # The file
    model: str | None = None
    recipe: str | None = None
    backend: str | None = None
    quantization: str | None = None
    fp16: bool | None = None
    kv_cache: str | None = None
    prompt_cache: bool | None = None
    program_sha256: str | None = None
    exported: bool | None = None  # notebook 02 made it, as against 07's `recipes`
    kl_of: str | None = None  # the file, or its weights in PyTorch

    # The user's own requests
    requests_id: str | None = None
    requests_check: Literal["passed", "failed", "unchecked"] | None = None

    # Where it ran
    target: str | None = None
    device: str | None = None
    chip: str | None = None
    gpu: str | None = None
    runner: str | None = None

    # When a baseline's file was at hand, each side's samples hold the other file's hash
    baseline_sha256: str | None = None  # on a run of the new file
    baseline_for: str | None = None  # on a run of the baseline's file

    # How it went
    warmed_up: bool | None = None
    throttled: bool | None = None
    check: Literal["passed", "failed", "unchecked"] | None = None
    error: str | None = None


def with_all_fields(samples: pd.DataFrame) -> pd.DataFrame:
    """The same table with a column for each field, and no phone's serial in `target`."""
    lacking = {name: None for name in Sample.model_fields if name not in samples}
    samples = samples.assign(**lacking).astype(dict.fromkeys(Figures.model_fields, float))
    public = samples["target"].map(public_name, na_action="ignore")
    is_endpoint = samples["backend"].isin(OTHER_SERVERS)
    return samples.assign(target=public.mask(is_endpoint, samples["target"]))


def whole_memory(samples: pd.DataFrame) -> pd.Series:
    """Each sample's peak RSS, or NaN where that may leave out the GPU's memory or be another's."""
    on_gpu = samples["backend"].isin([name for name, each in BACKENDS.items() if each.on_gpu])
    counted = samples["gpu"].astype("string").str.contains(GPUS_IN_RSS, na=False)
    # On the host, a `llama_main` reports at least the peak of the notebook that started it.
    is_llama_main = samples["runner"].astype("string").str.startswith("llama_main", na=False)
    inherited = is_llama_main & (samples["target"] == HOST)
    return samples["peak_rss_mib"].where((counted | ~on_gpu) & ~inherited)


def without_serial(sample: Json) -> Json:
    """The sample with its phone's public name wherever it had the serial or the address."""
    serial = sample.get("target")
    if not isinstance(serial, str) or sample.get("backend") in OTHER_SERVERS:
        return sample
    name = public_name(serial)
    cleaned = sample | {"target": name}
    # A log's name holds the serial as `safe_name` writes it.
    spellings = rf"\b({re.escape(serial)}|{re.escape(safe_name(serial))})\b"
    for field in ("cell", "error"):
        text = sample.get(field)
        if isinstance(text, str) and serial:
            text = re.sub(spellings, name, text)
            if "Unknown target" in text or "Several phones" in text:
                text = re.sub(OTHER_PHONES, "", text)
            cleaned[field] = text
    return cleaned
