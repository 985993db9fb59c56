"""A finished suite as a simulator: each of its points has a path, where its maps are."""

from collections.abc import Mapping, Sequence

import numpy as np

from lensloop.simulators.errors import SimulatorError

_TOLERANCE = 1e-4
"""Relative. It lets a user type a row's values with five digits."""


class SuiteSimulator:
    """Looks up the simulation at a point.

    Args:
        names: The parameters that identify a simulation.
        values: Their values, (simulation, name).
        paths: The file or directory of each simulation.
    """

    def __init__(self, names: Sequence[str], values: Sequence[Sequence[float]], paths: Sequence[str]) -> None:
        self._names, self._values, self._paths = names, np.array(values), paths

    def __call__(self, params: Mapping[str, float], seed: int) -> str:
        """Return the path of the simulation at `params`. It is the same for any `seed`."""
        return self._paths[self.find_row(params)]

    def find_row(self, params: Mapping[str, float]) -> int:
        """Return the index of the simulation at `params`, or raise `SimulatorError` with the nearest one's values."""
        scales = np.maximum(np.abs(self._values).max(axis=0), 1e-300)
        distances = (np.abs(self._values - [params[name] for name in self._names]) / scales).max(axis=1)
        if distances[row := int(distances.argmin())] > _TOLERANCE:
            nearest = ", ".join(
                f"{name} = {value:.8g}" for name, value in zip(self._names, self._values[row], strict=True)
            )
            raise SimulatorError(f"simulator.suite has no simulation at this point; the nearest is at {nearest}")
        return row
