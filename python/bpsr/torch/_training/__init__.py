"""Training in the style of BytePS and Horovod. byteps.torch gives these their public names."""
