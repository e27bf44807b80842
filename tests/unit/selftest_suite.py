"""Checks that need no device, and go wrong in every way. Child processes import this module."""

import ctypes
import os
import time
from contextlib import contextmanager

from vllm_accel.errors import AccelError
from vllm_accel.selftest.process import Suite
from vllm_accel.selftest.registry import Check, Skipped, check

STATE = {"rank": None, "broken": False}


@check("nothing")
def first(device):
    return str(os.getpid())


@check("sums", "pass --no-sums")
def wrong(device):
    print("said before failing")
    raise AssertionError("2 + 2 gave 5.")


@check("nothing")
def second(device):
    return str(os.getpid())


@check("pointers")
def crashes(device):
    ctypes.string_at(0)


@check("patience")
def hangs(device):
    time.sleep(600)


@check("the device")
def poisons(device):
    STATE["broken"] = True
    raise RuntimeError("illegal address")


@check("nothing")
def third(device):
    probe()


@check("nothing")
def absent(device):
    raise Skipped("No such unit.")


@check("ranks", all_ranks=True)
def one_rank_dies(device):
    if STATE["rank"].index == 1:
        os._exit(3)
    time.sleep(600)


@check("ranks", all_ranks=True)
def counts_ranks(device):
    return str(STATE["rank"].count)


def probe():
    assert not STATE["broken"]


@contextmanager
def suite(rank):
    STATE["rank"] = rank
    checks = [each for each in globals().values() if isinstance(each, Check)]
    yield Suite("a test device", checks, lambda check: check.run(None), probe)


def no_device(rank):
    raise AccelError("No device is there.")
