"""Generation with a trained model, from complete recordings and from streamed audio."""
