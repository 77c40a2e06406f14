"""The metrics of the BEAT and BEAT2 code releases, bugs included, for comparison with papers."""
