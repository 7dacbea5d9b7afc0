"""Benchmarks, their stored samples, statistics over them, and the gate."""

from nbhelpers.compare.benchmark import Protocol, measure, with_recipes
from nbhelpers.compare.gate import Gate, judge_example, rehearse
from nbhelpers.compare.outcome import conclude
from nbhelpers.compare.own_requests import OwnRequests
from nbhelpers.compare.sample import worst_check
from nbhelpers.compare.tables import by_phase, labels, leaderboard
