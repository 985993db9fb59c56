"""Seed the random generators that a simulator shares between calls, so that a row's noise depends on its seed alone."""

import random
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


def find_module_generators(modules: Iterable[ModuleType]) -> list[Any]:
    """Return the NumPy and standard-library generators that are global variables of `modules`, in a stable order."""
    values = [value for module in sorted(modules, key=lambda m: m.__name__) for value in vars(module).values()]
    return list({id(value): value for value in values if isinstance(value, GENERATOR_TYPES)}.values())


def seed_generators(seed: int, stream: int, generators: Iterable[Any] = ()) -> None:
    """Seed the global generators of NumPy, `random` and, if it is loaded, PyTorch.

    Each gets its own state, which is independent of any generator that the simulator creates from `seed`.

    Args:
        seed: The row's seed.
        stream: Distinguishes the stages of one row.
        generators: More generators to seed, from `find_module_generators`.
    """
    for index, generator in enumerate([np.random, random, sys.modules.get("torch"), *generators]):
        if generator is None:
            continue
        sequence = np.random.SeedSequence([seed, 0x6C656E73, stream, index])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(sequence).state
        elif generator is np.random or isinstance(generator, np.random.RandomState):
            generator.seed(sequence.generate_state(4))
        else:
            getattr(generator, "manual_seed", generator.seed)(int(sequence.generate_state(1, np.uint64)[0]))
