"""What the bindings have in common, under Horovod's names."""
