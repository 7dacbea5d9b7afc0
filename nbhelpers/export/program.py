"""An exported `.pte` in the workspace, with all that is known about it."""

import json
from dataclasses import dataclass

from nbhelpers._core import CookbookError, Json
from nbhelpers.export.options import Options
from nbhelpers.export.pte_file import PteFile
from nbhelpers.model import Model, StoredTokenizer
from nbhelpers.workspace import Artifact, Workspace, digest

FILE_NAME = "model.pte"
IMPORTED = "imported"  # the recipe of a file from elsewhere
LONGEST_TOKEN = 256  # characters


@dataclass
class Program(PteFile):
    """A `.pte` that a workspace keeps, and its tokenizer."""

    artifact: Artifact
    tokenizer: StoredTokenizer

    def __post_init__(self) -> None:
        facts = self.artifact.facts
        super().__init__(self.artifact.folder / FILE_NAME, facts["contents"])
        self.sha256 = self.artifact.sha256(FILE_NAME)
        self.bytes: int = self.artifact.record["files"][FILE_NAME]["bytes"]
        self.run_bytes: int = facts["run_bytes"]  # an estimate of the memory that it needs
        self.model_name: str = facts["model"]
        self.backend: str = facts["backend"]
        self.recipe: str = facts["recipe"]
        self.origin = {"model": self.model_name, "recipe": self.recipe, "backend": self.backend}
        # Where its quantized weights are in the workspace. A file from elsewhere has none.
        self.weights: str = facts.get("weights", "")

    @classmethod
    def open(cls, workspace: Workspace, place: str) -> "Program":
        """The program in the folder `place` of a workspace."""
        artifact = workspace.open(place)
        return cls(artifact, StoredTokenizer(workspace.open(artifact.facts["tokenizer"])))

    @property
    def options(self) -> Options:
        """What it was exported with. A file from elsewhere has none."""
        return Options(**self.artifact.facts["options"])

    @property
    def variant(self) -> str:
        """The recipe, followed by whatever is not as usual, as in `calibrated 4w fp16`."""
        return IMPORTED if self.recipe == IMPORTED else self.options.variant

    @property
    def json_schema(self) -> Json | None:
        """The schema that its answers follow. A file from elsewhere does not say."""
        text = "" if self.recipe == IMPORTED else self.options.json_schema
        return json.loads(text) if text else None

    def is_made_from(self, model: Model) -> bool:
        """Whether it was exported from that model's weights and tokenizer."""
        return digest(model.content) == self.artifact.facts.get("source")

    def count_prompt(self, prompt: str) -> int:
        """The prompt's tokens, if this program can take it."""
        if "\0" in prompt:
            raise CookbookError("The prompt holds a NUL character, where the runner would cut it.")
        if len(prompt) > LONGEST_TOKEN * self.context_length:  # refused before it is tokenized
            raise self._too_long(f"over {self.context_length:,}")
        count = len(self.tokenizer.encode(prompt))
        if count == 0:
            raise CookbookError("The prompt is empty. Give the model some text.")
        if count > self.max_prompt_tokens:
            raise self._too_long(f"{count:,}")
        return count

    def _too_long(self, count: str) -> CookbookError:
        return CookbookError(
            f"The prompt has {count} tokens, and this program takes {self.max_prompt_tokens:,}. "
            "Shorten it, or export with a larger context_length."
        )
