"""Encoding of input rows as a numeric matrix. Training, file scoring and HTTP share one encoder."""

from margrave.encoding.base import EncodedRows
from margrave.encoding.encoder import Encoder, PublicSchema
from margrave.encoding.features import Feature
from margrave.encoding.text import Tfidf

__all__ = ["EncodedRows", "Encoder", "Feature", "PublicSchema", "Tfidf"]
