"""Assertions on the facts that a message names, which leave its wording free."""

import re

A_NODE = r"\b(?:ranks?|server|worker) \d|\bthe scheduler"


def check_names(message, *facts):
    """Each fact is a pattern that must be found, in any order."""
    for fact in facts:
        assert re.search(fact, message), f"{fact!r} is not in {message!r}"


def about(node, fact):
    """A pattern for a node and then a fact, with no other node named between them."""
    return rf"{node}(?!\d)(?:(?!{A_NODE}).)*{fact}"
