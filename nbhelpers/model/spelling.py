"""How a runner's output reaches us with no byte lost.

`llama_main` does not print a token that is a single unprintable byte, so characters that are
split across tokens, as much of Chinese is, come out broken. A byte-level vocabulary spells each
byte with a printable character. The runner's tokenizer leaves that spelling alone, but for spaces
and newlines, and we turn it back into bytes here.
"""

DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "Ġ"}, "content": " "},
        {"type": "Replace", "pattern": {"String": "Ċ"}, "content": "\n"},
    ],
}

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_BY_CHARACTER = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(256 + index): bytes([byte]) for index, byte in enumerate(_OTHERS)
}


def to_bytes(spelled: str) -> bytes:
    return b"".join(_BYTE_BY_CHARACTER.get(char) or char.encode() for char in spelled)
