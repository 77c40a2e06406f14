"""Word embeddings from pretrained text models."""
