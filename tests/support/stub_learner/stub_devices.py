"""The stub learner accepts Ray's simulated GPUs."""


def require_gpu(gpu_count):
    pass
