"""Evaluation reports in JSON, CSV and HTML."""
