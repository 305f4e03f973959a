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

    # Another thread may be the one that draws. If so, it goes on while this one sleeps. It may also
    # have drawn just once, so those that remain must advance in a second run too.
    of_other_threads = _advanced_by(lambda: time.sleep(2 * duration), suspects)
    suspects = [generator for generator in suspects if generator not in of_other_threads]
    return bool(_advanced_by(run, suspects))


def _all_generators() -> list[Generator]:
    """Every generator in the process.

    Code may reach one by any path, and only the garbage collector lists them all.
    """
    objects = gc.get_objects()
    # There can be millions, so built-in iterators visit them, and no line of Python runs for each.
    generator_types = {kind for kind in set(map(type, objects)) if _has_state(kind)}
    is_generator = map(generator_types.__contains__, map(type, objects))
    # The collector does not list what `gc.freeze` has set aside, such as what imports have made.
    of_modules = [np.random.get_bit_generator(), random.random.__self__]  # pyright: ignore[reportFunctionMemberAccess, reportAttributeAccessIssue]
    return list(dict.fromkeys([*of_modules, *itertools.compress(objects, is_generator)]))


def _has_state(kind: type) -> bool:
    """Whether this is a class of generators whose state can be read, as the system's cannot."""
    return issubclass(kind, Generator) and not issubclass(kind, random.SystemRandom)


def _advanced_by(run: Callable[[], Any], generators: list[Generator]) -> list[Generator]:
    """Call `run`, and give those of the generators whose state has changed meanwhile."""
    before = list(map(_state, generators))
    run()
    pairs = zip(generators, before, strict=True)
    return [generator for generator, state in pairs if _state(generator) != state]


def _state(generator: Generator) -> bytes:
    """A generator's state as bytes, since the arrays inside it cannot be compared with ==."""
    state = generator.getstate() if isinstance(generator, random.Random) else generator.state
    return pickle.dumps(state)
