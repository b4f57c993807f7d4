"""What byteps.mxnet is made of."""
