"""Converts between bytes and a tokenizer's ids, so that text can pass between two vocabularies."""

import filecmp
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from nebulasd.model.checkpoint.hub import has_tokenizer
from nebulasd.model.checkpoint.source import Source
from nebulasd.text.tokenizer import Tokenizer

_BROKEN = re.compile("([\udc80-\udcff]+)")  # invalid UTF-8 bytes, as `surrogateescape` decodes them


def same_ids(ours: str, theirs: str) -> bool:
    """Whether the tokenizers in two folders have the same ids. If either folder has none, assume they do."""
    if not (has_tokenizer(ours) and has_tokenizer(theirs)):
        return True
    files = Path(ours, "tokenizer.json"), Path(theirs, "tokenizer.json")
    if all(file.is_file() for file in files) and filecmp.cmp(*files, shallow=False):
        return True  # without the seconds that loading them takes
    return Tokenizer(ours, ours).shares_ids(Tokenizer(theirs, theirs))


class Spelling:
    def __init__(self, folder: str, vocab: int) -> None:
        """`vocab` is the number of rows in the model's embedding."""
        self.tokenizer = Tokenizer(folder, folder)
        self.beginning = self.tokenizer.beginning
        self.tokens = [self.tokenizer.token_bytes(id) for id in range(vocab)]
        # If two tokens have the same bytes, the later id wins, since byte-fallback tokens come first.
        self.ids = {data: id for id, data in enumerate(self.tokens) if data}
        self._longest = max(map(len, self.ids))

    @classmethod
    def load(cls, source: Source, vocab: int) -> "Spelling":
        return cls(source.tokenizer_folder(), vocab)

    def decode(self, ids: Iterable[int]) -> bytes:
        return b"".join([self.tokens[id] for id in ids])

    def encode(self, data: bytes) -> list[int]:
        """Return ids that decode to `data`, using the tokenizer where possible.

        Greedy longest match is the fallback for invalid UTF-8, and for text that the tokenizer would change,
        such as by adding a leading space.
        """
        ids: list[int] = []
        for index, piece in enumerate(_BROKEN.split(data.decode(errors="surrogateescape"))):
            wanted = piece.encode(errors="surrogateescape")
            # `split` puts the invalid bytes at the odd indices.
            encoded = [] if index % 2 or not piece else self.tokenizer.encode(piece, sys.maxsize, False)
            spells_it = max(encoded, default=0) < len(self.tokens) and self.decode(encoded) == wanted
            ids += encoded if spells_it else self._longest_matches(wanted)
        return ids

    def _longest_matches(self, data: bytes) -> Iterator[int]:
        """Tokenize by greedy longest match, skipping any byte at which no token matches."""
        at = 0
        while at < len(data):
            ends = range(min(at + self._longest, len(data)), at, -1)
            end = next((end for end in ends if data[at:end] in self.ids), None)
            if end:
                yield self.ids[data[at:end]]
            at = end or at + 1
