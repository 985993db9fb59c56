"""Shape noise on the survey's pixels."""

import numpy as np

from lensloop.simulators.survey import Survey


class ShapeNoise:
    """The shape noise of `survey`: Gaussian, or that of its catalogue's galaxies under random rotations.

    Rotation gives a pixel the noise Σ aᵢ exp(iφᵢ), where aᵢ is a galaxy's |e| times its fraction of the pixel's weight.
    Its second and fourth cumulants follow Σ a² and Σ a⁴, and the odd ones vanish. One term of amplitude (Σ a⁴)^¼ plus
    a Gaussian with the remaining variance has the same first five cumulants, for any number of galaxies.
    """

    def __init__(self, survey: Survey) -> None:
        self.shape = survey.bins, 2, *survey.shape
        # Random numbers cost more than the transforms, so masked pixels get none.
        self.unmasked_indices = np.flatnonzero(np.repeat(survey.footprint[:, None], 2, axis=1))
        """The flat indices of the unmasked values in shear of shape `shape`."""
        self._rms = self._gather_unmasked(survey.noise)
        self._amplitude = None
        if survey.rotation is not None:
            self._amplitude = self._gather_unmasked(survey.rotation[:, 1])
            self._rms = np.sqrt(np.maximum(self._rms**2 - self._amplitude**2 / 2, 0))
            self._pixel_counts = survey.footprint.reshape(survey.bins, -1).sum(axis=1)

    def sample_values(self, rng: np.random.Generator) -> np.ndarray:
        """Return one float32 value from `rng` for each unmasked index."""
        noise = self._rms * rng.standard_normal(len(self.unmasked_indices), dtype=np.float32)
        if self._amplitude is not None:
            angles = (np.float32(2 * np.pi) * rng.random(count, dtype=np.float32) for count in self._pixel_counts)
            noise += self._amplitude * np.concatenate([f(angle) for angle in angles for f in (np.cos, np.sin)])
        return noise

    def sample_shear(self, rng: np.random.Generator) -> np.ndarray:
        """Return one realisation from `rng` as shear, (bin, component, y, x), with 0 where masked."""
        result = np.zeros(self.shape, np.float32)
        result.reshape(-1)[self.unmasked_indices] = self.sample_values(rng)
        return result

    def _gather_unmasked(self, maps: np.ndarray) -> np.ndarray:
        return np.repeat(maps[:, None].astype(np.float32), 2, axis=1).take(self.unmasked_indices)
