"""Text files as people save them: with or without a BOM, with any line ending."""

import json
from pathlib import Path
from typing import Any

from nbhelpers._core.console import shorten, size_text
from nbhelpers._core.errors import CookbookError

Json = dict[str, Any]


def read_text(path: str | Path, *, limit_bytes: int = 10**7, errors: str = "strict") -> str:
    path = Path(path).expanduser()
    try:
        if (size := path.stat().st_size) > limit_bytes:
            raise CookbookError(
                f"{shorten(path)} is {size_text(size)}, and the limit is "
                f"{size_text(limit_bytes)}. Use a smaller file."
            )
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise CookbookError(f"Cannot read {shorten(path)}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CookbookError(f"{shorten(path)} is not UTF-8 text. Save it as UTF-8.") from error


def read_json_object(path: Path) -> Json:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise CookbookError(f"{shorten(path)} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise CookbookError(f"{shorten(path)} should hold one JSON object, in braces.")
    return content
