"""Network architectures, preprocessing and checkpoints."""
