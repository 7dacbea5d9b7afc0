"""How text reaches a runner, and comes back, with no byte lost.

`llama_main` does not print a token that is a single unprintable byte, so characters that are
split across tokens, as much of Chinese is, come out broken. A byte-level vocabulary spells each
byte with a printable character. The runner's tokenizer leaves that spelling alone, but for spaces
and newlines, and we turn it back into bytes here.

The runner's C++ does not split text as other tokenizers do, SentencePiece's among them. For
those it gets a vocabulary whose words are the ids, and reads and writes `1 450 7483 `.
"""

from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DECODER = decoders.Sequence([decoders.Replace("Ġ", " "), decoders.Replace("Ċ", "\n")])

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_BY_CHARACTER = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(256 + index): bytes([byte]) for index, byte in enumerate(_OTHERS)
}


def to_bytes(spelled: str) -> bytes:
    return b"".join(_BYTE_BY_CHARACTER.get(char) or char.encode() for char in spelled)


def of_ids(ids: Iterable[int]) -> str:
    return "".join(f"{token} " for token in ids)


def ids_tokenizer(size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({of_ids([i]): i for i in range(size)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer
