"""Checks of arguments that have little or no effect, where a misplaced one would go unnoticed."""

import numbers

from .._call import is_flag


def _refusal(what: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{what} is {value!r}, but it must be {wanted}; pass options by keyword")


def check_flags(**given: object) -> None:
    for what, value in given.items():
        if value is not None and not is_flag(value):
            raise _refusal(what, value, "true or false")


def check_texts(**given: object) -> None:
    for what, value in given.items():
        if not isinstance(value, str | None):
            raise _refusal(what, value, "a str")


def check_devices(**given: object) -> None:
    """Whatever tf.device takes."""
    for what, value in given.items():
        if not (isinstance(value, str | None) or callable(value) or hasattr(value, "device_type")):
            raise _refusal(what, value, "a device's name")


def check_integers(**given: object) -> None:
    for what, value in given.items():
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise _refusal(what, value, "an integer")
