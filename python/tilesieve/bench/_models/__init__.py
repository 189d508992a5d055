"""The benchmark of whole steps of models, beside the best arrangement of stock PyTorch."""
