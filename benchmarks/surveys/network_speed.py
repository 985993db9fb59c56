"""Training examples per second of the map network, batches and noise included, in a learner subprocess as in a run.

Each setting is trained in two processes with separate compilation caches, whose weights must be equal.
"""

import argparse
import hashlib
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.settings import MapNetworkSettings
from lensloop.orchestrator.execution.learner import LearnerProcess


@dataclass(frozen=True)
class SpeedRequest:
    settings: MapNetworkSettings
    shape: tuple

    def sample_noise(self, count, rng):
        return rng.standard_normal((count, *self.shape), np.float32).astype(np.float16)

    def compute_result(self):
        """Return the device, the seconds of the first and of the second training, and a digest of the weights."""
        import jax

        from lensloop.learners.cnn.batches import TrainingExamples
        from lensloop.learners.cnn.round import BAND_COUNT
        from lensloop.learners.cnn.training import CnnTrainer
        from lensloop.learners.numerics.compilation import configure_jax

        configure_jax()
        rng = np.random.default_rng(0)
        targets = rng.normal(size=(32, 2))
        clean = [np.float16(np.exp(0.2 * row[0])) * self.sample_noise(8, rng) for row in targets]
        noisy, row_targets = [patches + self.sample_noise(8, rng) for patches in clean], targets[:, None].repeat(8, 1)
        examples = TrainingExamples(clean, targets, noisy, row_targets, 0 * row_targets)
        maps = Maps(clean, noisy, noisy[0][0], self.sample_noise, [(1, 1, False), (-1, -1, True)])
        trainer, seconds = CnnTrainer(self.settings, self.shape[0], 2, BAND_COUNT), []
        for step_count in (1, self.settings.steps):
            start = time.perf_counter()
            weights, losses = trainer.train(trainer.initialise_weights(0)[None], maps, [examples], step_count, 0)
            seconds.append(time.perf_counter() - start)
        return jax.devices()[0].device_kind, seconds, hashlib.sha256(weights).hexdigest()[:12], losses[0, [0, -1]]


def main():
    from network_speed import SpeedRequest  # The subprocess cannot import `__main__`.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="resnet18")
    parser.add_argument("--pixels", type=int, default=224)
    parser.add_argument("--bins", type=int, default=1)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    settings = MapNetworkSettings(architecture=args.architecture, batch=args.batch, steps=args.steps)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    for _ in range(args.processes):
        with tempfile.TemporaryDirectory() as cache_directory:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
            learner = LearnerProcess(1, args.gpus)
            try:
                request = SpeedRequest(settings, (args.bins, args.pixels, args.pixels))
                device, seconds, digest, losses = learner.run_request(request)
            finally:
                learner.close()
        print(
            f"{args.architecture}, batch {args.batch}, {device}: {args.steps * args.batch / seconds[1]:,.0f} examples "
            f"a second in {seconds[1]:.1f} s, after {seconds[0]:.0f} s to compile; loss {losses.round(2)}; "
            f"weights {digest}",
            flush=True,
        )


if __name__ == "__main__":
    main()
