"""Sweeps and their results: search spaces, statistics, tables and pictures."""
