"""Generation for many requests at once. Needs PyTorch and Transformers."""
