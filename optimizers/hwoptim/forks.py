"""Notice a fork, after which torch's thread pool must not be used."""

import os

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def in_a_forked_child() -> bool:
    return _forked
