"""Where a run's time goes, from an ETDump."""

from nbhelpers.profile.dump import RECORDED, capture, given, opening
from nbhelpers.profile.events import leaf_events, per_step
