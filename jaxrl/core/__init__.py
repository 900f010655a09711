"""Protocols, spaces, field declarations and random keys: what every other package builds on."""
