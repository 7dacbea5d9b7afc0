"""A row of a checklist: what was looked for, what was found, and the fix."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from nbhelpers._core.errors import CookbookError


class Check(NamedTuple):
    name: str
    found: str
    ok: bool
    fix: str = ""
    needed: bool = True  # False when the job at hand can go on without it

    @property
    def row(self) -> dict[str, str]:
        state = "ok" if self.ok else "PROBLEM" if self.needed else "optional"
        fix = "" if self.ok else self.fix
        return {"check": self.name, "state": state, "found": self.found, "fix": fix}


def table(checks: Iterable[Check]) -> Any:
    import pandas as pd

    return pd.DataFrame(check.row for check in checks)


def require(checks: Iterable[Check]) -> None:
    if problems := [f"{c.name}: {c.found}. {c.fix}" for c in checks if c.needed and not c.ok]:
        raise CookbookError("\n".join(problems))
