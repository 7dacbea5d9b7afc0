"""Where a run's time goes, from an ETDump."""

from nbhelpers.profile.dump import RECORDED, capture, count_shaders, given, opening
from nbhelpers.profile.events import leaf_events, per_step

__all__ = ["RECORDED", "capture", "count_shaders", "given", "leaf_events", "opening", "per_step"]
