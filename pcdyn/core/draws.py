"""Noticing that code draws random numbers from NumPy or from Python's `random`."""

import gc
import itertools
import pickle
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Generator = np.random.BitGenerator | random.Random


def draws_numbers(run: Callable[[], Any]) -> bool:
    """Whether each call of `run` advances some random generator.

    The numbers themselves cannot tell: `rng.random() < 0.01` nearly always gives the same answer.
    """
    generators = _all_generators()
    started = time.perf_counter()
    suspects = _advanced_by(run, generators)
    duration = time.perf_counter() - started
    if not suspects:
        return False

    # Another thread may be the one that draws. If so, it goes on while this one sleeps.
    others = _advanced_by(lambda: time.sleep(2 * duration), suspects)
    suspects = [generator for generator in suspects if generator not in others]
    return bool(_advanced_by(run, suspects))


def _all_generators() -> list[Generator]:
    """Generators are listed nowhere but in the collector, and code may reach one by any path."""
    things = gc.get_objects()
    kinds = {kind for kind in set(map(type, things)) if _has_state(kind)}
    # There can be millions, so no line of Python runs for each.
    return list(itertools.compress(things, map(kinds.__contains__, map(type, things))))


def _has_state(kind: type) -> bool:
    return issubclass(kind, Generator) and not issubclass(kind, random.SystemRandom)


def _advanced_by(run: Callable[[], Any], generators: list[Generator]) -> list[Generator]:
    before = list(map(_state, generators))
    run()
    pairs = zip(generators, before, strict=True)
    return [generator for generator, state in pairs if _state(generator) != state]


def _state(generator: Generator) -> bytes:
    is_python = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_python else generator.state)
