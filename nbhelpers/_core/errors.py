"""The one exception that users are meant to read."""

import difflib
from collections.abc import Iterable


class CookbookError(Exception):
    """A failure whose message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: show the message without frames of our plumbing.
        return [f"{type(self).__name__}: {self}"]


def unknown_name(what: str, name: str, valid: Iterable[str]) -> CookbookError:
    """The error for a name that is not among `valid`, with the nearest one that is."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return CookbookError(f"Unknown {what} {name!r}.{hint} Valid: {', '.join(names)}.")
