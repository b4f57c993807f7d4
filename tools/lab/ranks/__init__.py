"""What the workers of the training scenarios run. Unlike the rest of the lab, it needs PyTorch."""
