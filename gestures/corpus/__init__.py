"""Source recordings, and the datasets that `gestures prepare` builds from them."""
