"""Regular expressions that match every spelling with a given category key.

ONNX has no operator for Unicode normalization or case folding, but it has RegexFullMatch. The expressions
are derived from the key function itself, and use only syntax that RE2 and Python's `re` share.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby, permutations

type KeyFunction = Callable[[object], str]

# No code point from here on has a case mapping or a decomposition, or is whitespace.
_CODE_POINT_LIMIT = 0x30000
_MAX_REORDERED_MARKS = 4
_MAX_PATTERN_LENGTH = 300_000  # RE2 limits the size of a compiled pattern

_decompose = partial(unicodedata.normalize, "NFD")


class PatternBuilder:
    def __init__(self, compute_key: KeyFunction) -> None:
        self._compute_key = compute_key
        # For each decomposed substring of a key, the other strings that fold to it.
        self._variants: dict[str, list[str]] = defaultdict(list)
        for character in map(chr, range(_CODE_POINT_LIMIT)):
            if unicodedata.category(character) in ("Cn", "Co", "Cs"):
                continue
            if (folded := self._fold_text(character)) != character:
                self._variants[folded].append(character)
            # Under the Turkish mapping, I followed by a combining dot does not fold one character at a time.
            decomposed = _decompose(character)
            if len(decomposed) > 1 and "".join(map(self._fold_text, decomposed)) != folded:
                self._variants[folded].append(decomposed)
        self._max_fold_length = max(map(len, self._variants))
        self._whitespace = self._build_atom(" ")

    def build_pattern(self, key: str) -> str:
        """Return an expression that fully matches the texts whose key is `key`, or raise OverflowError."""
        text = _decompose(key)
        pattern = ""
        for is_reorderable, group in groupby(_split_clusters(text), _has_reorderable_marks):
            if is_reorderable:
                pattern += "".join(
                    _join_alternatives([*map(self._build_sequence, _permute_marks(cluster))])
                    for cluster in group
                )
            else:
                pattern += self._build_sequence("".join(group))
        if text and unicodedata.combining(text[0]):  # A spacing accent folds to a space and a mark.
            pattern = _join_alternatives([pattern, self._build_sequence(f" {text}")])
        if self._compute_key(f"{key}.") == key:
            pattern += f"{self._build_atom('.')}?"
        if self._compute_key(f"{key}.0") == key:
            pattern += f"(?:{self._build_atom('.')}{self._build_atom('0')}+)?"
        return _check_length(f"{self._whitespace}*{pattern}{self._whitespace}*")

    def _fold_text(self, text: str) -> str:
        """The delimiters keep the key function from trimming whitespace or a final period."""
        return _decompose(self._compute_key(f"#{text}#"))[1:-1]

    def _build_atom(self, folded: str) -> str:
        """Match one variant of `folded`, or `folded` itself if it is one character."""
        variants = [folded] * (len(folded) == 1) + self._variants.get(folded, [])
        characters = "".join(variant for variant in variants if len(variant) == 1)
        alternatives = [f"[{_escape_text(characters)}]"] * bool(characters)
        return _join_alternatives(
            alternatives + [_escape_text(variant) for variant in variants if len(variant) > 1]
        )

    def _build_sequence(self, text: str) -> str:
        """Match `text`, in which one variant such as a ligature may cover several characters."""
        spans_by_boundary: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for start in range(len(text)):
            for stop in range(start + 2, min(start + self._max_fold_length, len(text)) + 1):
                if text[start:stop] in self._variants:
                    for index in range(start + 1, stop):
                        spans_by_boundary[index].append((start, stop))

        def build_span(start: int, stop: int) -> str:
            prefix = f"{self._whitespace}*" if text[start] == " " else ""
            return prefix + self._build_atom(text[start:stop])

        @cache
        def build_range(start: int, stop: int) -> str:
            if stop - start <= 1:
                return build_span(start, stop) if stop > start else ""
            crossing_spans = {
                index: [span for span in spans_by_boundary[index] if start <= span[0] and span[1] <= stop]
                for index in range(start + 1, stop)
            }
            # Each span across the split repeats both sides, so prefer an uncrossed split, then a central one.
            split = min(
                crossing_spans, key=lambda index: (bool(crossing_spans[index]), abs(2 * index - start - stop))
            )
            return _join_alternatives(
                [build_range(start, split) + build_range(split, stop)]
                + [
                    build_range(start, a) + build_span(a, b) + build_range(b, stop)
                    for a, b in crossing_spans[split]
                ]
            )

        return build_range(0, len(text))


get_pattern_builder = cache(PatternBuilder)


def _split_clusters(text: str) -> list[str]:
    """Split `text` into base characters, each with its combining marks."""
    clusters: list[str] = []
    for character in text:
        if clusters and unicodedata.combining(character):
            clusters[-1] += character
        else:
            clusters.append(character)
    return clusters


def _has_reorderable_marks(cluster: str) -> bool:
    return len(cluster) - 1 <= _MAX_REORDERED_MARKS and len(_permute_marks(cluster)) > 1


def _permute_marks(cluster: str) -> list[str]:
    """Return the canonically equivalent orders of the marks, which Vietnamese and Arabic keyboards produce."""
    orders = {cluster[0] + "".join(marks) for marks in permutations(cluster[1:])}
    return sorted(order for order in orders if _decompose(order) == cluster)


def _join_alternatives(patterns: list[str]) -> str:
    return _check_length(patterns[0] if len(patterns) == 1 else f"(?:{'|'.join(patterns)})")


def _check_length(pattern: str) -> str:
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise OverflowError(
            f"The pattern has {len(pattern):,} characters; the limit is {_MAX_PATTERN_LENGTH:,}."
        )
    return pattern


def _escape_text(text: str) -> str:
    return "".join(
        f"\\x{ord(character):02x}" if character.isascii() and not character.isalnum() else character
        for character in text
    )
