"""Benchmarks, run from a checkout. README.md here lists the commands."""
