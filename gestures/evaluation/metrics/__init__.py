"""The metrics that an evaluation computes."""
