"""The check that JAX can compute on a GPU. Without it JAX would fall back to the CPU."""

import socket

import jax

from lensloop.learners.errors import LearnerError
from lensloop.learners.numerics.compilation import configure_jax


def require_gpu(gpu_count: float) -> None:
    """Raise `LearnerError` unless JAX's default device is a GPU on which a convolution runs.

    Args:
        gpu_count: The value of `learner.gpus`, for the message.
    """
    configure_jax()
    try:
        if (backend := jax.default_backend()) != "gpu":
            raise RuntimeError(f"its default backend is {backend!r}")
        # A driver or a cuDNN of the wrong version fails only when a kernel runs.
        image = jax.numpy.ones((2, 8, 8, 8))
        jax.lax.conv(image, image, (1, 1), "SAME").block_until_ready()
    # JAX fails an assertion if JAX_PLATFORMS names only platforms that have no device.
    except (RuntimeError, AssertionError) as error:
        raise LearnerError(
            f"learner.gpus = {gpu_count:g}, but JAX has no working GPU on {socket.gethostname()}: "
            f"{str(error) or 'it found no device'}. Run pip install '/path/to/lensloop[cuda]', and check nvidia-smi, "
            "CUDA_VISIBLE_DEVICES and JAX_PLATFORMS; or remove learner.gpus"
        ) from None
