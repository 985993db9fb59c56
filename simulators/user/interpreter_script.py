"""The script that `InterpreterSimulator` runs. It must work in an old Python 3 that has only NumPy."""

import sys


def main() -> None:
    """Call the function that the arguments name, and save its result: as `-`, or as `-NAME` for each map."""
    # This replaces the script's own directory, whose modules could shadow the user's.
    sys.path[0], module, function, params, seed, output_path = sys.argv[1:]
    import importlib
    import json
    import random

    import numpy as np

    def seed_generators(entropy: int) -> None:
        np.random.seed([entropy, 0x6C656E73])  # noqa: NPY002
        random.seed("lens" + str(entropy))

    seed_generators(2**31)  # Every call must draw the same values on import.
    simulate = getattr(importlib.import_module(module), function)
    seed_generators(int(seed))
    result = simulate(json.loads(params), int(seed))
    arrays = {}
    for name, values in result.items() if isinstance(result, dict) else [("", result)]:
        arrays["-" + name] = values.astype(float).filled(np.nan) if np.ma.is_masked(values) else values
    np.savez(output_path, **arrays)


if __name__ == "__main__":
    main()
