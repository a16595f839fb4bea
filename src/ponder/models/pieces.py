"""The bytes of each token. Decoding alone loses them where a token holds part of a character."""

import re
from typing import Any

UNKNOWN = "\ufffd"
# Byte-level vocabularies write printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Pieces(dict[int, bytes]):
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # At the start of a text, some tokenizers drop a word's leading space.
        self.anchor = tokenizer("0", add_special_tokens=False).input_ids

    def __missing__(self, token: int) -> bytes:
        text = self._decode([*self.anchor, token])[len(self._decode(self.anchor)) :]
        self[token] = (self._raw(token) if UNKNOWN in text else text.encode()) or UNKNOWN.encode()
        return self[token]

    def _raw(self, token: int) -> bytes:
        name = self.tokenizer.convert_ids_to_tokens(token)
        if fallback := re.fullmatch(r"<0x(\w\w)>", name):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTES.__getitem__, name)) if set(name) <= _BYTES.keys() else b""

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))
