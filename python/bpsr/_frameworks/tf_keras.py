"""Refuses Keras 2, also where Keras 3 can't be imported."""


def refuse_keras_2(given: object, what: str) -> None:
    if any(each.__module__.partition(".")[0] == "tf_keras" for each in type(given).__mro__):
        raise ValueError(
            f"the {what} is from tf_keras (Keras 2), but this call needs Keras 3; unset "
            "TF_USE_LEGACY_KERAS and import keras in place of tf_keras, or keep tf_keras and "
            "average in your training step with byteps.tensorflow's DistributedGradientTape"
        )
