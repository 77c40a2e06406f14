"""Transcript formats, and their normalization to timed words."""
