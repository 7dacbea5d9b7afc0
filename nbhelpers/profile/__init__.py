"""Where a run's time goes, from an ETDump."""

from nbhelpers.profile.dump import (
    SAMPLE,
    Dump,
    capture,
    count_shaders,
    given,
    opening,
    shader_events,
)
from nbhelpers.profile.events import (
    COPIES,
    DELEGATED,
    GPU,
    HOST_SIDE,
    PORTABLE,
    REMAINDER,
    advice,
    leaf_events,
    per_step,
    summary,
)

__all__ = [
    "COPIES",
    "DELEGATED",
    "GPU",
    "HOST_SIDE",
    "PORTABLE",
    "REMAINDER",
    "SAMPLE",
    "Dump",
    "advice",
    "capture",
    "count_shaders",
    "given",
    "leaf_events",
    "opening",
    "per_step",
    "shader_events",
    "summary",
]
