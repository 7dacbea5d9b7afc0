"""The plumbing under the cookbook's notebooks."""

from nbhelpers._core import checklist
from nbhelpers._core.console import Progress, hushed, print_piece, shorten, show_command
from nbhelpers._core.errors import CookbookError

__all__ = [
    "CookbookError",
    "Progress",
    "checklist",
    "hushed",
    "print_piece",
    "shorten",
    "show_command",
]
