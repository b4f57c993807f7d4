"""Assertions on the facts that a message names, which leave its wording free."""

import re


def check_names(message, *facts):
    """Each fact is a pattern that must be found, in any order."""
    for fact in facts:
        assert re.search(fact, message), f"{fact!r} is not in {message!r}"
