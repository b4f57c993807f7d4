"""What the ranks of Gloo and of training run. Unlike the rest of the lab, it needs PyTorch."""
