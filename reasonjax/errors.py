"""The one exception that a user's mistake raises."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend. The command line prints it and exits with status 2."""


class NothingToLearn(UserError):
    """A model's samples gave a method no data. A pipeline can go on without that stage."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a mistyped name, with the nearest valid one or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} {name!r}. {remedy}")
