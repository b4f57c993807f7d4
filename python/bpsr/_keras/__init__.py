"""What byteps.keras is made of."""

import keras

if int(keras.__version__.partition(".")[0]) < 3 or keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"byteps.keras needs Keras 3 on TensorFlow, but this is Keras {keras.__version__} on "
        f"{keras.backend.backend()}; upgrade it, or set KERAS_BACKEND=tensorflow"
    )
