"""Word timing from audio: forced alignment and speech recognition."""
