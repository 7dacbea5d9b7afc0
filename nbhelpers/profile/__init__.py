"""Where a run's time goes, from an ETDump."""

from nbhelpers.profile.advice import by_kind, what_to_try
from nbhelpers.profile.blocks import read_blocks
from nbhelpers.profile.dump import RECORDINGS, capture, given, opening
from nbhelpers.profile.events import leaf_events, per_step
