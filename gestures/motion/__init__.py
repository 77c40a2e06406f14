"""Skeletons, motion clips, retargeting and motion file formats."""
