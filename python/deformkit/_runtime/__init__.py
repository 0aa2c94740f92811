"""What makes any operator a PyTorch operator: checks, loading, autograd, autocast and vmap."""
