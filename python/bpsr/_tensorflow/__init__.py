"""What byteps.tensorflow is made of."""
