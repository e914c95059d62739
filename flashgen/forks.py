"""Refusing to work in a child that was forked while another thread was inside flashgen.

That thread does not exist in the child. Its locks stay held for ever, those of NVRTC and of Python's imports too, and
whatever it was building stays half made.
"""

import contextlib
import os
import threading

from flashgen.errors import DeviceError

_inside: list[int] = []  # a thread's identifier, once for each guard that it is in
_interrupted = False


class fork_guard(contextlib.ContextDecorator):
    """Wraps whatever may take a lock, compile or import. A warm call on GPU arrays and their stream does none."""

    def __enter__(self) -> None:
        if _interrupted:
            raise DeviceError(
                "this process was forked while another thread was in a flashgen call: fork before or after such a "
                'call, or start child processes with multiprocessing\'s "spawn" method'
            )
        _inside.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        _inside.remove(threading.get_ident())


def _note_fork() -> None:
    global _interrupted
    _interrupted |= any(thread != threading.get_ident() for thread in _inside)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
