"""What the report's first screen says was not run."""

import pytest

from nbhelpers.cli.overview import overview

NO_PHONE = "Nothing here ran on a phone."
NO_CHECK = "No answer of the vulkan file was checked."
ON_A_PHONE = {"target": "R58M", "backend": "vulkan"}
SERVED = ON_A_PHONE | {"program_sha256": "a", "requests": 5, "failed": 0, "check": "passed"}
RUN = ON_A_PHONE | {"name": "long prompt"}


@pytest.mark.parametrize(
    ("step", "facts", "parameters", "said"),
    [
        ("profile", ON_A_PHONE, {"etdump": ""}, {NO_CHECK}),
        ("profile", ON_A_PHONE, {"etdump": "theirs.etdump"}, {NO_PHONE, NO_CHECK}),
        ("serve", SERVED, {}, set()),
        ("serve", SERVED | {"failed": 5}, {}, {NO_PHONE, NO_CHECK}),
        ("serve", {"target": "cloud-ai-100", "backend": "vLLM"}, {}, {NO_PHONE, NO_CHECK}),
        ("deploy", {"runs": [RUN | {"check": "passed"}]}, {}, set()),
        ("deploy", {"runs": [RUN | {"check": "unchecked"}]}, {}, {NO_CHECK}),
        ("compare", {"measured": [ON_A_PHONE | {"check": "unchecked"}]}, {}, {NO_CHECK}),
    ],
)
def test_each_notebook_counts_for_what_it_ran_and_checked(step, facts, parameters, said):
    export = {"facts": {"summaries": [{"backend": "vulkan", "bytes": 1}]}}
    topics = dict(overview({"export": export, step: {"facts": facts, "parameters": parameters}}))
    assert {NO_PHONE, NO_CHECK} & set(topics["Not run"]) == said
