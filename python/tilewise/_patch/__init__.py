"""Sends PyTorch's own attention calls to this library, on request."""
