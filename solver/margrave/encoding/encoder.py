"""The encoder stored in a model: fitting, input dispatch and the public schema."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.sparse import csr_array, issparse

from margrave.arrays import Floats, Matrix
from margrave.encoding import imputation, transforms
from margrave.encoding.base import BaseEncoder, EncodedRows
from margrave.encoding.example import find_public_category_columns, synthesize_example, to_json_value
from margrave.encoding.features import Feature
from margrave.encoding.sparse_rows import compact_columns, to_canonical_csr
from margrave.errors import InputError
from margrave.parsing.normalization import MAX_COLUMNS

_MAX_UNCOMPACTED_WIDTH = 2**20


class PublicSchema(NamedTuple):
    """The input schema that may be disclosed to clients without access to the training data."""

    features: Sequence[Feature]
    example: Any
    # Empty if the features are unnamed or include a text. A private category appears as `#` and its code.
    column_names: list[str]


class Encoder(BaseEncoder, frozen=True):
    """Encodes rows as `width` numeric columns. The model scales them afterwards."""

    @classmethod
    def create_numeric(
        cls, width: int, names: Iterable[object] | None = None, *, sparse: bool = False, index_base: int = 0
    ) -> Encoder:
        """Create an encoder of `width` numeric features. It rejects missing values until `fit`."""
        features = () if names is None else tuple(Feature(str(name)) for name in names)
        if not 0 < width <= MAX_COLUMNS:
            raise InputError(
                f"The data has {width:,} feature columns. The supported range is 1 to {MAX_COLUMNS:,}."
            )
        if names is not None and len({feature.name for feature in features}) != width:
            raise InputError(f"The {width} columns need {width} unique names. Rename the duplicates.")
        return cls(int(width), features, sparse, int(index_base))

    @classmethod
    def create_sparse(cls, matrix: csr_array, index_base: int = 0) -> tuple[Encoder, csr_array]:
        """Return an encoder for a canonical CSR `matrix`, and the matrix in the encoder's columns.

        If `matrix` has far more columns than entries, the unused columns are dropped.
        """
        width = matrix.shape[1]
        encoder = cls.create_numeric(width, sparse=True, index_base=index_base)
        if width <= max(_MAX_UNCOMPACTED_WIDTH, 4 * matrix.nnz):
            return encoder, matrix
        used_columns = np.unique(matrix.indices).astype(np.int64) if matrix.nnz else np.zeros(1, np.int64)
        encoder = replace(
            encoder, width=len(used_columns), kept=tuple(used_columns.tolist()), full_width=width
        )
        return encoder, compact_columns(matrix, used_columns)

    @property
    def column_names(self) -> list[str]:
        return [name for feature in self.features for name in feature.column_names]

    def fit(self, matrix: Matrix, weights: Floats | None = None, skew: bool = False) -> Encoder:
        """Return a copy with the imputation values, transforms and example fitted to the training rows.

        `matrix` has shape (row_count, width), with NaN for missing values. `skew` enables the asinh transform
        of skewed columns.
        """
        layout = self.layout
        weights = np.ones(matrix.shape[0]) if weights is None else np.asarray(weights, dtype=np.float64)
        statistics = imputation.compute_column_statistics(matrix, weights)
        skew_parameters = (
            transforms.fit_skew_parameters(matrix, weights, layout, statistics, bool(self.named))
            if skew
            else {}
        )
        ranges = transforms.fit_date_ranges(matrix, weights, layout)
        # Impute these columns with a median or midrange, because one outlier would shift the mean.
        imputation_overrides = {column: median for column, (median, _) in skew_parameters.items()}
        imputation_overrides |= {
            column: (minimum + maximum) / 2 for column, (minimum, maximum) in ranges.items()
        }
        imputation_overrides |= transforms.compute_interval_medians(matrix, weights, layout, ranges)
        positive_weight_mask = weights > 0
        unweighted_statistics = (
            statistics
            if (weights == positive_weight_mask).all()
            else imputation.compute_column_statistics(matrix, positive_weight_mask.astype(float))
        )
        nonzero_counts = unweighted_statistics.nonzero_fractions * positive_weight_mask.sum()
        public_columns = find_public_category_columns(nonzero_counts, layout)
        return replace(
            self,
            fills=imputation.compute_imputation_values(statistics, layout) | imputation_overrides,
            skewed=skew_parameters,
            ranges=ranges,
            idf=transforms.fit_idf(matrix, weights, layout),
            common=public_columns,
            typical=synthesize_example(
                matrix, weights, layout, nonzero_counts, public_columns, self.sparse and not self.named
            ),
        )

    def encode(self, rows: Any, encoding: str | None = None) -> EncodedRows:
        """Encode an array, sparse matrix, list of rows, data frame or file. None and NaN are missing values.

        `encoding` is the character encoding of a text file; None detects it.
        """
        if isinstance(rows, list | tuple):
            return self.encode_rows(rows)
        if isinstance(rows, np.ndarray):
            return self.encode_array(rows)
        if issparse(rows):
            return self.encode_sparse(to_canonical_csr(rows))
        if isinstance(rows, Mapping):
            raise InputError("The rows are a single mapping. Pass a list of rows, such as [row].")
        if isinstance(rows, str | os.PathLike) or hasattr(type(rows), "columns"):
            from margrave.encoding.data_sources import encode_all

            return encode_all(self, rows, encoding)
        return self.encode_array(np.asarray(rows))

    def encode_without_skew_transform(self, rows: Any) -> Matrix:
        """Encode and impute `rows` without the skew transform, giving the input of `encode_expanded`."""
        return replace(self, skewed={}).encode(rows).matrix

    def get_example(self) -> Any:
        """Return a valid JSON instance with representative values that equals no training row."""
        if self.sparse and not self.named:
            return {
                "indices": [
                    (self.kept or range(self.width))[column_index] + self.index_base
                    for column_index in self.typical
                ],
                "values": [*self.typical.values()],
            }
        row = [
            to_json_value(feature, self.typical.get(feature_index, 0.0))
            for feature_index, feature in enumerate(self.features)
        ]
        for feature_index, _ in self.layout.get_features_of_type("vector"):
            span = self.layout.get_column_slice(feature_index)
            imputation_values = {} if feature_index in self.typical else self.fills or {}
            means = (imputation_values.get(column, 0.0) for column in range(span.start, span.stop))
            row[feature_index] = [float(f"{mean:.3g}") for mean in means]
        return dict(zip(self.layout.names, row, strict=True)) if self.named else row

    def build_public_schema(self, support_vectors: Matrix) -> PublicSchema:
        """Return the schema without vocabularies, rare categories or those of high-cardinality features.

        If the model has no training counts (`common` is None), categories are counted in `support_vectors`,
        which are a subset of the training rows.
        """
        if not self.named:
            return PublicSchema(self.features, self.get_example(), [])
        layout, public_columns = self.layout, self.common
        if public_columns is None:
            public_columns = find_public_category_columns(
                np.asarray((support_vectors == 1).sum(axis=0)), layout
            )
        public_column_set, example_values = set(public_columns), dict(self.typical)
        features, column_names = [], []
        for feature_index, (feature, start_column) in enumerate(
            zip(self.named, layout.column_offsets.tolist(), strict=False)
        ):
            public_categories = {
                code: name
                for code, name in enumerate(feature.categories)
                if start_column + code in public_column_set
            }
            if feature.categories and example_values.get(feature_index, 0.0) not in public_categories:
                example_values[feature_index] = None
            features.append(
                Feature(feature.name, feature.type, tuple(public_categories.values()), size=feature.size)
            )
            masked_categories = tuple(
                public_categories.get(code, f"#{code}") for code in range(len(feature.categories))
            )
            column_names += replace(feature, categories=masked_categories, terms=()).column_names
        return PublicSchema(
            features,
            replace(self, typical=example_values).get_example(),
            [] if layout.get_features_of_type("text") else column_names,
        )
