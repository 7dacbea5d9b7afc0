"""What quantization costs: a program's distance from the float model, and its right answers."""

from nbhelpers.quality.answers import ask, outside_the_schema, score_answers, whole_answers
from nbhelpers.quality.dial import by_size
from nbhelpers.quality.example import EXAMPLE_CHATS, EXAMPLE_SCHEMA, with_example_schema
from nbhelpers.quality.passages import SHIPPED_TEXT, read_passages
from nbhelpers.quality.requests import requests_id
from nbhelpers.quality.scores import (
    by_layer,
    files_to_compare,
    score,
    scored_on,
    standard_kl,
    summarize,
)
