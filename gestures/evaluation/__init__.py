"""Evaluation of generated motion: metrics, quality gates and reports."""
