"""Reference formulas and gradients, each written once for NumPy arrays and torch tensors."""
