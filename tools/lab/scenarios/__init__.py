"""What tools/benchmark can measure."""
