"""TF-IDF encoding of text: tokenization, term counting and weighting."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from itertools import compress, count, filterfalse, repeat
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import jit
from margrave.parsing.normalization import fold_turkish_i

MAX_TERMS = 2**18
_MAX_NGRAM_LENGTH = 8
# Scripts without spaces between words: Thai, Lao, Myanmar, Khmer, Tai Le, New Tai Lue, Tai Tham, kana and Han.
UNSPACED_SCRIPTS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf"
    "\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f\U00020000-\U0003ffff"
)
_SYMBOLS = "!?$%£€\u2600-\u27bf\U0001f300-\U0001faff"
# Greek omits the accent in upper case.
_GREEK_ACCENTS = str.maketrans("άέήίόύώ", "αεηιουω", "\N{COMBINING ACUTE ACCENT}")
# The character ranges of the "words" tokenizer, which models of formats 1 and 2 use.
_LEGACY_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# Python's `\w` excludes combining accents and the vowel signs of Indic scripts.
_LEGACY_COMBINING_MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
TOKEN_PATTERNS = {
    "words": rf"(?:[^\W{_LEGACY_UNSPACED_SCRIPTS}]|[{_LEGACY_COMBINING_MARKS}])+"
    rf"|[{_LEGACY_UNSPACED_SCRIPTS}{_SYMBOLS}]",
    "scikit-learn": r"\b\w\w+\b",
}
# Finds the same tokens in ASCII text, in half the time.
_tokenize_ascii = re.compile(r"\w+|[!?$%]", re.ASCII).findall


@cache
def _compile_tokenizer(name: str) -> Callable[[str], list[str]]:
    """Return the tokenizer called `name`.

    A "unicode" token is a word, a symbol, or one letter of an unspaced script with its combining marks.
    """
    if name != "unicode":
        return re.compile(TOKEN_PATTERNS[name]).findall
    marks = "".join(char for char in map(chr, range(0xFE00)) if unicodedata.category(char).startswith("M"))
    letter = rf"[^\W{UNSPACED_SCRIPTS}]"
    return re.compile(rf"{letter}(?:{letter}|[{marks}])*|\w[{marks}]*|[{_SYMBOLS}]").findall


def _fold_case(text: str) -> str:
    """Return the same string for a text in any letter case, in any language."""
    return unicodedata.normalize("NFC", fold_turkish_i(text.casefold()).translate(_GREEK_ACCENTS))


class Tfidf(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """TF-IDF options. The names and meanings follow scikit-learn's TfidfVectorizer."""

    tokens: Literal["words", "unicode", "scikit-learn"] = "words"
    lowercase: bool = True
    strip_accents: Literal["unicode", "ascii"] | None = None
    analyzer: Literal["word", "char", "char_wb"] = "word"
    stop_words: tuple[str, ...] = ()
    ngram_range: tuple[int, int] = (1, 2)
    binary: bool = False
    sublinear_tf: bool = True
    norm: Literal["l1", "l2"] | None = "l2"

    def __post_init__(self) -> None:
        if not 1 <= self.ngram_range[0] <= self.ngram_range[1] <= _MAX_NGRAM_LENGTH:
            raise ValueError(
                f"n-grams must have from 1 to {_MAX_NGRAM_LENGTH} words; got ngram_range={self.ngram_range}"
            )

    @cached_property
    def _stop_words(self) -> frozenset[str]:
        return frozenset(self.stop_words)

    def _preprocess(self, text: str) -> str:
        if self.tokens != "scikit-learn" and not text.isascii():
            text = unicodedata.normalize("NFKC", text)
        if self.lowercase:
            text = _fold_case(text) if self.tokens == "unicode" and not text.isascii() else text.lower()
        if self.strip_accents is None or text.isascii():
            return text
        text = unicodedata.normalize("NFKD", text)
        if self.strip_accents == "ascii":
            return text.encode("ascii", "ignore").decode()
        return "".join(filterfalse(unicodedata.combining, text))

    def extract_terms(self, text: str) -> list[str]:
        """Return the n-grams of `text`, including duplicates. A word n-gram is joined with spaces."""
        text = self._preprocess(text)
        if self.analyzer == "word":
            return self._extract_word_ngrams(text)
        min_length, max_length = self.ngram_range
        if self.analyzer == "char":
            return _extract_character_ngrams(re.sub(r"\s\s+", " ", text), min_length, max_length)
        padded_words = [f" {word} " for word in text.split()]
        return [
            ngram
            for word in padded_words
            for ngram in _extract_character_ngrams(word, min(min_length, len(word)), max_length)
        ]

    def _extract_word_ngrams(self, text: str) -> list[str]:
        is_ascii_words = self.tokens != "scikit-learn" and text.isascii()
        words = (_tokenize_ascii if is_ascii_words else _compile_tokenizer(self.tokens))(text)
        if self.stop_words:
            words = [word for word in words if word not in self._stop_words]
        min_length, max_length = self.ngram_range
        terms = words.copy() if min_length == 1 else []
        shifted_words = [words]
        for length in range(2, max_length + 1):
            shifted_words.append(words[length - 1 :])
            if length >= min_length:
                terms += map(" ".join, zip(*shifted_words, strict=False))
        return terms


def _extract_character_ngrams(text: str, min_length: int, max_length: int) -> list[str]:
    return [
        text[start : start + size]
        for size in range(min_length, max_length + 1)
        for start in range(len(text) - size + 1)
    ]


class TermCounts(NamedTuple):
    """The document-term count matrix in COO format, sorted by row and then column."""

    rows: Indices
    columns: Indices
    values: Floats


def count_terms(texts: Iterable[str], tfidf: Tfidf, vocabulary: Mapping[str, int]) -> TermCounts:
    """Count the terms of each text, ignoring those that are not in `vocabulary`."""
    term_indices, lengths = _index_terms(texts, tfidf, lambda terms: map(vocabulary.get, terms, repeat(-1)))
    return _build_term_counts(term_indices, lengths, len(vocabulary))


def fit_vocabulary(texts: Iterable[str], tfidf: Tfidf) -> tuple[tuple[str, ...], TermCounts]:
    """Return the terms in order of appearance, limited to the `MAX_TERMS` most frequent, and their counts."""
    vocabulary: dict[str, int] = defaultdict(count().__next__)
    term_indices, lengths = _index_terms(texts, tfidf, lambda terms: map(vocabulary.__getitem__, terms))
    if len(vocabulary) <= MAX_TERMS:
        return tuple(vocabulary), _build_term_counts(term_indices, lengths, len(vocabulary))
    keep_mask = np.zeros(len(vocabulary), dtype=bool)
    keep_mask[np.argsort(-np.bincount(term_indices), kind="stable")[:MAX_TERMS]] = True
    new_indices = np.where(keep_mask, keep_mask.cumsum() - 1, -1)
    return tuple(compress(vocabulary, keep_mask)), _build_term_counts(
        new_indices[term_indices], lengths, MAX_TERMS
    )


def _index_terms(
    texts: Iterable[str], tfidf: Tfidf, get_indices: Callable[[list[str]], Iterable[int]]
) -> tuple[Indices, list[int]]:
    """Return the concatenated term indices of `texts`, and each text's term count.

    Only one text's term strings are in memory at a time.
    """
    term_indices: list[int] = []
    lengths = []
    for terms in map(tfidf.extract_terms, texts):
        term_indices += get_indices(terms)
        lengths.append(len(terms))
    return np.fromiter(term_indices, np.int64, len(term_indices)), lengths


def _build_term_counts(term_indices: Indices, lengths: list[int], vocabulary_size: int) -> TermCounts:
    # One sort groups the terms by row, with out-of-vocabulary terms first.
    stride = vocabulary_size + 1
    keys = np.arange(1, len(lengths) * stride + 1, stride).repeat(lengths) + term_indices
    keys.sort()
    rows, counts = np.empty_like(term_indices), np.empty(len(term_indices))
    entry_count = _count_sorted_keys(keys, stride, rows, term_indices, counts)
    return TermCounts(rows[:entry_count], term_indices[:entry_count], counts[:entry_count])


@jit
def _count_sorted_keys(keys: Indices, stride: int, rows: Indices, columns: Indices, counts: Floats) -> int:
    entry_count = 0
    for index in range(len(keys)):
        if keys[index] % stride:
            if index == 0 or keys[index] != keys[index - 1]:
                rows[entry_count] = keys[index] // stride
                columns[entry_count] = keys[index] % stride - 1
                counts[entry_count] = 0.0
                entry_count += 1
            counts[entry_count - 1] += 1.0
    return entry_count


def compute_idf(document_frequencies: Floats, document_count: float) -> Floats:
    """Return scikit-learn's smoothed IDF. A term in no document gets 0, like an out-of-vocabulary term."""
    return np.where(
        document_frequencies > 0, np.log((1 + document_count) / (1 + document_frequencies)) + 1, 0.0
    )


@jit
def apply_tfidf(
    values: Floats,
    columns: Array,
    indptr: Array,
    start_column: int,
    idf: Floats,
    binary: bool,
    sublinear: bool,
    norm: int,
) -> None:
    """Convert the counts in `len(idf)` CSR columns from `start_column` to TF-IDF weights, in place.

    `norm` is 1 for L1, 2 for L2, or 0 for no normalization.
    """
    for row in range(len(indptr) - 1):
        total = 0.0
        for index in range(indptr[row], indptr[row + 1]):
            if start_column <= columns[index] < start_column + len(idf) and values[index] > 0:
                term_count = 1.0 if binary else values[index]
                frequency = 1 + math.log(term_count) if sublinear and term_count > 1 else term_count
                values[index] = weight = frequency * idf[columns[index] - start_column]
                total += weight * weight if norm == 2 else weight
        if norm and total > 0:
            row_norm = math.sqrt(total) if norm == 2 else total
            for index in range(indptr[row], indptr[row + 1]):
                if start_column <= columns[index] < start_column + len(idf):
                    values[index] /= row_norm
