"""The commands that run on a Ray cluster."""
