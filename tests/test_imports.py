"""What keeps the short waits short: the imports that are not made."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from nbhelpers._core import as_if_absent


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("nbhelpers.cli.pipeline", {"huggingface_hub", "pandas", "jsonschema"}),
        ("nbhelpers.run.check, nbhelpers.profile", {"torch", "transformers", "jsonschema"}),
    ],
)
def test_slow_libraries_are_imported_only_when_they_are_used(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    assert not unwanted & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_a_package_is_absent_only_within_the_block_and_only_if_it_was_not_in_use():
    with as_if_absent("tabnanny", "pytest"):
        assert find_spec("pytest") and not find_spec("tabnanny")
    assert find_spec("tabnanny") and sys.modules["pytest"] is pytest
