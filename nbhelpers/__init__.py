"""The plumbing under the cookbook's notebooks."""

from nbhelpers.errors import CookbookError

__all__ = ["CookbookError"]
