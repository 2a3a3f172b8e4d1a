"""Readers for delimited text, LIBSVM text, workbooks, Parquet and data frames; and output writers."""
