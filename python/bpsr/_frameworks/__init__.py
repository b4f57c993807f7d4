"""What the bindings for TensorFlow, Keras, MXNet and JAX share. It imports none of them."""
