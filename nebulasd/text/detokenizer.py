"""Incremental detokenization. Joined, an output's pieces equal what transformers decodes."""

from nebulasd.text.pieces import Piece
from nebulasd.text.tokenizer import Tokenizer, Utf8Decoder


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, skip_special: bool, starts_text: bool) -> None:
        """`starts_text` means that no text precedes the output, so SentencePiece drops a leading space."""
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._starts_text = starts_text
        self._decoder = Utf8Decoder("replace")
        # SentencePiece decodes a run of byte tokens as a whole, and one bad byte spoils all of it.
        # So a run is buffered until it ends. `waiting` has the pieces that it gives if it proves valid.
        self._byte_run: list[int] = []
        self.waiting: list[Piece] = []

    def feed(self, token: int) -> list[Piece]:
        tokenizer = self._tokenizer
        data, mark = tokenizer.token_bytes(token), tokenizer.marks.get(token)
        if self._skip_special and token in tokenizer.special:
            piece = Piece(tokenizer.special[token], hidden=True, is_mark=bool(mark))
            if not self._byte_run:
                return [piece]
            self.waiting.append(piece)
            return []
        if token in tokenizer.byte_tokens:
            self._byte_run.append(token)
            self.waiting.append(Piece(self._decoder.decode(data)))
            return []
        if not data:
            return []
        before = self.flush() if mark or self._byte_run else []
        if self._starts_text and not tokenizer.byte_level:
            data = tokenizer.decode([token]).encode()
        self._starts_text = False
        return [*before, Piece(mark, is_mark=True) if mark else Piece(self._decoder.decode(data))]

    def flush(self) -> list[Piece]:
        """Return all the text that is still buffered, as if the output ended here."""
        unfinished = self._decoder.decode(b"", True)
        if not self._byte_run:
            return [Piece(unfinished)]
        text = self._tokenizer.decode(self._byte_run, starts_text=self._starts_text)
        pieces = self.waiting
        self._byte_run = []
        self.waiting = []
        self._starts_text = False
        if text == "".join(piece.text for piece in pieces if not piece.hidden):
            return pieces
        return [Piece(text), *(piece for piece in pieces if piece.hidden)]
