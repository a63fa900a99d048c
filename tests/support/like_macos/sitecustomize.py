"""With this folder on PYTHONPATH, our code finds nothing that only Linux has.

Libraries keep to the system that they were built for, so they still see all of it.
"""

import ctypes
import os
import sys


def is_ours(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("distsgda", "__main__")


def hide(module, prefixes=(), **replaced):
    class Hiding(type(module)):
        def __getattribute__(self, name):
            if (name in replaced or name.startswith(prefixes)) and is_ours(sys._getframe(1)):
                if name in replaced:
                    return replaced[name]
                raise AttributeError(name)
            return super().__getattribute__(name)

    module.__class__ = Hiding


def hide_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")):
        frame = sys._getframe(1)
        if is_ours(frame.f_back if frame.f_globals["__name__"].startswith("pathlib") else frame):
            raise FileNotFoundError(arguments[0])


hide(sys, platform="darwin")
hide(os, ("sched_", "SCHED_", "memfd_", "pidfd_", "posix_f", "fdatasync", "fork", "O_TMPFILE"))
hide(ctypes, CDLL=lambda name: object())  # No prctl, no malloc_trim and no GNU OpenMP.
sys.addaudithook(hide_files)
