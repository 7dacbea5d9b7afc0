"""What a stored sample may hold. Fields that are not named here are kept, and never computed on."""

from typing import Annotated, Literal

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, create_model

FORMAT = 1
Amount = Annotated[float, Field(ge=0, le=1e15)]
Count = Annotated[Amount, Field(multiple_of=1)]  # pandas saves 16 as 16.0
_FIELDS = {
    str: (
        *("time", "measurement_id", "participant", "model", "recipe", "backend", "target"),
        *("device", "chip", "runner", "quantization", "program_sha256", "error"),
    ),
    bool: ("fp16", "exported", "throttled"),
    Count: (
        *("group_size", "context_length", "prefill_chunk", "program_bytes", "weight_bytes"),
        *("cpu_threads", "concurrency", "prompt_length", "generation_length"),
    ),
    Amount: (
        *("prefill_tokens_per_second", "decode_tokens_per_second", "peak_rss_mib"),
        *("prefill_seconds", "decode_seconds", "time_to_first_token_seconds"),
    ),
    float: ("kl",),
    Literal["passed", "failed", "unchecked"]: ("check",),
}

Sample: type[BaseModel] = create_model(  # type: ignore[call-overload]
    "Sample",
    __config__=ConfigDict(strict=True, allow_inf_nan=False),
    format=(int, ...),
    id=(str, ...),
    **{name: (kind | None, None) for kind, names in _FIELDS.items() for name in names},  # type: ignore[operator]
)


def with_all_fields(samples: pd.DataFrame) -> pd.DataFrame:
    """The same table with a column for each field, whichever release stored the samples."""
    lacking = {name: None for name in Sample.model_fields if name not in samples}
    numbers = [*_FIELDS[Count], *_FIELDS[Amount], *_FIELDS[float]]
    samples = samples.assign(**lacking).astype(dict.fromkeys(numbers, float))
    return samples.replace({"runner": {"^wheel ": "Python runtime "}}, regex=True)  # 0.1's name
