"""The one parser of thinking and answer. It works on bytes, so where a text is cut into pieces makes no difference."""

import codecs
from typing import Literal

from ponder.core.records import DELIMITERS, Reply

Part = Literal["thinking", "answer", "tag"]


class Reader:
    def __init__(self, delimiters: tuple[str, str], opened: bool) -> None:
        self.opener, self.closer = (each.encode() for each in delimiters)
        self.text = bytearray()
        self.settled = 0  # the bytes after this may yet turn out to be a delimiter
        self.marks: list[tuple[int, Part]] = [(0, "thinking" if opened else "answer")]  # where each part starts

    @property
    def inside(self) -> bool:
        return self.marks[-1][1] == "thinking"

    def settle(self, final: bool = False) -> bool:
        """Read on as far as is certain, and say whether a delimiter stands there."""
        awaited = [self.closer] if self.inside else [self.opener, self.closer]  # a stray closer is no answer either
        if found := [place for each in awaited if (place := self.text.find(each, self.settled)) >= 0]:
            self.settled = min(found)
            return True
        self.settled = len(self.text) if final else min(map(self._start_of_partial, awaited))
        return False

    def cross(self) -> None:
        """Step over the delimiter that `settle` found."""
        opens = not self.inside and self.text.startswith(self.opener, self.settled)
        end = self.settled + len(self.opener if opens else self.closer)
        self.marks += [(self.settled, "tag"), (end, "thinking" if opens else "answer")]
        self.settled = end

    def _start_of_partial(self, delimiter: bytes) -> int:
        place = self.text.find(delimiter[0], max(self.settled, len(self.text) - len(delimiter) + 1))
        while place >= 0 and not delimiter.startswith(self.text[place:]):
            place = self.text.find(delimiter[0], place + 1)
        return len(self.text) if place < 0 else place

    def feed(self, piece: bytes, final: bool = False) -> None:
        self.text += piece
        while self.settle(final):
            self.cross()

    def rewind(self, size: int) -> None:
        del self.text[size:]
        self.settled = min(self.settled, size)
        while self.marks[-1][0] > size or self.marks[-1][1] == "tag":
            self.settled = min(self.settled, self.marks.pop()[0])

    def splits_character(self, place: int) -> bool:
        before = self.text[max(0, place - 3) : place]
        unfinished = codecs.utf_8_decode(before, "replace", False)[1] < len(before)
        return unfinished and (place == len(self.text) or self.text[place] >> 6 == 0b10)

    def parts(self, start: int, end: int) -> list[tuple[Part, str]]:
        """The text between two places, without its delimiters."""
        ends = [place for place, _ in self.marks[1:]] + [end]
        spans = [(part, max(a, start), min(b, end)) for (a, part), b in zip(self.marks, ends, strict=True)]
        return [(part, self.text[a:b].decode(errors="replace")) for part, a, b in spans if a < b and part != "tag"]


def split(reply: Reply) -> tuple[str, str]:
    """A whole reply's thinking and its answer."""
    before, after = Reader(DELIMITERS, reply.opened), Reader(DELIMITERS, reply.opened and not reply.cut)
    before.feed(reply.text[: reply.cut].encode(errors="replace"), final=True)
    after.feed(reply.text[reply.cut :].encode(errors="replace"), final=True)
    parts = [("thinking", text) for _, text in before.parts(0, before.settled)] + [*after.parts(0, after.settled)]
    thinking, answer = ("".join(text for part, text in parts if part == kind) for kind in ("thinking", "answer"))
    return thinking.strip(), answer.strip()
