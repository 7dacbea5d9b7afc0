"""How text reaches a runner, and comes back, with no byte lost.

`llama_main` does not print a token that is a single unprintable byte, so characters that are
split across tokens, as much of Chinese is, come out broken. A byte-level vocabulary spells each
byte with a printable character. The runner's tokenizer leaves that spelling alone, but for spaces
and newlines, and we turn it back into bytes here.

The runner's C++ does not split text as other tokenizers do, SentencePiece's among them. For
those it gets a vocabulary whose words are the ids, and reads and writes `1 450 7483 `.
"""

from collections.abc import Iterable
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

DECODER = decoders.Sequence([decoders.Replace("Ġ", " "), decoders.Replace("Ċ", "\n")])


@cache
def _byte_by_character() -> dict[str, bytes]:
    """A printable byte stands for itself, and the others get the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    table = {chr(byte): bytes([byte]) for byte in printable}
    return table | {chr(code): bytes([byte]) for code, byte in enumerate(others, 0x100)}


def to_bytes(spelled: str) -> bytes:
    """The bytes that a byte-level vocabulary's characters stand for. Others are left as UTF-8."""
    table = _byte_by_character()
    return b"".join(table.get(character) or character.encode() for character in spelled)


def steps_that_drop_unknown_bytes(tokenizer: Tokenizer) -> list[normalizers.Normalizer]:
    """Delete the ASCII characters that a byte-level vocabulary lacks, before text is split.

    SmolLM2's lacks six control characters. Hugging Face's tokenizer skips such a character, and
    the C++ drops the whole word that holds it.
    """
    unknown = [
        f"\\x{byte.hex()}"
        for character, byte in _byte_by_character().items()
        if byte.isascii() and tokenizer.token_to_id(character) is None
    ]
    return [normalizers.Replace(Regex(f"[{''.join(unknown)}]"), "")] if unknown else []


def of_ids(ids: Iterable[int]) -> str:
    """The text that `ids_tokenizer` reads as these ids."""
    return "".join(f"{token} " for token in ids)


def ids_tokenizer(size: int) -> Tokenizer:
    """A tokenizer whose words are the ids below `size`, each followed by a space."""
    words = {of_ids([token]): token for token in range(size)}
    tokenizer = Tokenizer(models.BPE(words, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer
