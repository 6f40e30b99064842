"""The inside of a SentencePiece model."""

from enum import IntEnum
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from lm.data.tokenizers.base import Tokenizer


class Piece(IntEnum):
    """The kinds of piece. GGUF numbers them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def read_proto(tokenizer: Tokenizer) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(tokenizer.serialized)  # type: ignore[attr-defined]
