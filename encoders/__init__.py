"""The two sources of embeddings: a frozen ViT on images, and precomputed feature files."""
