"""Turn input data into an encoded `Dataset`. Imputation and scaling are fitted later, in `training`.

`loading.load_dataset` passes arrays to `array_loading` and tables to `table_loading`, whose steps are:

1. `column_roles` finds the target, weight and group columns, and `margrave.io` reads the table.
2. `target_column` parses the target into `labels.Labels`.
3. `type_inference` chooses each feature's type, or a reason in `excluded_columns` to exclude it.
4. `margrave.encoding` lays out the matrix, and `targets` attaches the targets.
5. `split_selection` chooses the `split.Split`, from `split_columns` and `duplicates`.

`sampling`, `splits` and `class_weights` operate on the finished `Dataset`.
"""

from margrave.dataset.dataset import Dataset

__all__ = ["Dataset"]
