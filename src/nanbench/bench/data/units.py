"""Text to tokens and back. Token 0 is the blank."""

import io
import string
from collections.abc import Iterable, Sequence
from typing import Protocol

from nanbench.bench.config.schema import Units
from nanbench.errors import InputError

_ENGLISH = " '" + string.ascii_lowercase


class Tokeniser(Protocol):
    """This turns text into tokens, and back."""

    @property
    def size(self) -> int: ...

    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Characters:
    """Its units are the English letters, and whatever else the training transcripts hold."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.alphabet = _ENGLISH + "".join(sorted(set().union(*texts) - set(_ENGLISH)))
        self._tokens = {character: token for token, character in enumerate(self.alphabet, 1)}
        self.size = len(self.alphabet) + 1

    def encode(self, text: str) -> list[int]:
        return [self._tokens[character] for character in text if character in self._tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token - 1] for token in tokens if token)


class Subwords:
    """`size` is as configured even where a small corpus fills fewer pieces, so that a model keeps its shape."""

    def __init__(self, model: bytes, size: int) -> None:
        import sentencepiece

        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = size

    def encode(self, text: str) -> list[int]:
        return list(self._pieces.encode(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._pieces.decode([token for token in tokens if 0 < token < len(self._pieces)]))


def train_subwords(texts: Iterable[str], units: Units) -> bytes:
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type=units.kind,
            vocab_size=units.size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            pad_id=0,
            unk_id=1,
            bos_id=-1,
            eos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2] or "there is no text"
        raise InputError(
            f"Cannot train {units.size} {units.kind} units on the training transcripts: {reason}"
        ) from None
    return model.getvalue()
