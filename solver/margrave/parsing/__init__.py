"""Parsing of numbers, dates, names and missing values from strings, without a dataframe library."""
