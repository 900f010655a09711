"""Thin agents that ask the most of the contracts, written with public names alone."""
