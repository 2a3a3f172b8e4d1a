"""Margrave's benchmarks. README.md in this directory lists the commands."""
