"""PyTorch's flex_attention: users' functions are traced, and become the hooks of a variant."""
