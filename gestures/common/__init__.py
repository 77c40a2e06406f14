"""Errors, storage, caching, settings and text parsing, which every other package uses."""
