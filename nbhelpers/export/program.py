"""An exported `.pte` in the workspace, with all that is known about it."""

from dataclasses import dataclass
from pathlib import Path

from nbhelpers._core.errors import CookbookError
from nbhelpers.export.recipes import Options
from nbhelpers.model import Tokenizer
from nbhelpers.workspace import Artifact, Json, Workspace

FILE_NAME = "model.pte"


@dataclass(frozen=True)
class Program:
    artifact: Artifact
    tokenizer: Tokenizer

    @classmethod
    def open(cls, workspace: Workspace, relative_folder: str) -> "Program":
        artifact = workspace.open(relative_folder)
        return cls(artifact, Tokenizer(workspace.open(artifact.facts["tokenizer"])))

    @property
    def path(self) -> Path:
        return self.artifact.folder / FILE_NAME

    @property
    def sha256(self) -> str:
        return self.artifact.sha256(FILE_NAME)

    @property
    def bytes(self) -> int:
        return self.path.stat().st_size

    @property
    def backend(self) -> str:
        return self.artifact.facts["backend"]

    @property
    def recipe(self) -> str:
        return self.artifact.facts["recipe"]

    @property
    def options(self) -> Options:
        """What it was exported with. A file from elsewhere has none."""
        return Options(**self.artifact.facts["options"])

    @property
    def variant(self) -> str:
        """The recipe, followed by whatever is not as usual: the quantization, and `fp16`."""
        options = self.artifact.facts.get("options", {})
        words = self.recipe, options.get("quantization"), options.get("fp16") and "fp16"
        return " ".join(word for word in words if word and word != "8da4w")

    @property
    def origin(self) -> Json:
        return {name: self.artifact.facts[name] for name in ("model", "recipe", "backend")}

    @property
    def contents(self) -> Json:
        """What was read back from the file: see `contents.read_contents`."""
        return self.artifact.facts["contents"]

    @property
    def context_length(self) -> int:
        metadata = self.contents["metadata"]
        return metadata.get("get_max_context_len") or metadata["get_max_seq_len"]

    @property
    def max_prompt_tokens(self) -> int:
        """One less than the context, unless the file came from elsewhere with a known fault."""
        accepted = self.contents["tokens_per_call"]
        if 1 < accepted < self.contents["metadata"]["get_max_seq_len"]:
            return min(accepted, self.context_length - 1)
        return self.context_length - 1

    @property
    def max_prompt_tokens_before_1_5(self) -> int:
        """Older runtimes give garbage once a Vulkan 8da4w call has more tokens than inputs."""
        width = self.contents["narrowest_gpu_layer"]
        too_wide = width and width < self.contents["tokens_per_call"]
        return min(width, self.max_prompt_tokens) if too_wide else self.max_prompt_tokens

    def count_prompt(self, prompt: str) -> int:
        """The prompt's tokens, if this program can take it."""
        if "\0" in prompt:
            raise CookbookError("The prompt holds a NUL character, where the runner would cut it.")
        # No token is this long, so a huge prompt is refused before it is tokenized.
        huge = len(prompt) > 256 * self.context_length
        count = self.context_length if huge else len(self.tokenizer.encode(prompt))
        if count == 0:
            raise CookbookError("The prompt is empty. Give the model some text.")
        if count > self.max_prompt_tokens:
            raise CookbookError(
                f"The prompt has {'over ' if huge else ''}{count:,} tokens, and this program takes "
                f"{self.max_prompt_tokens:,}. Shorten it, or export with a larger context_length."
            )
        return count

    def summary(self, workspace: Workspace) -> Json:
        return {**self.origin, "path": workspace.relative(self.path), "bytes": self.bytes}
