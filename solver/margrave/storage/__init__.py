"""Atomic writes, output path checks and object stores."""
