"""Count the workers that fit on a cluster's nodes."""

import math
from collections.abc import Mapping, Sequence

type Resources = Mapping[str, float]
"""Amounts by Ray's resource name."""


def count_slots(nodes: Sequence[Resources], required: Resources) -> int:
    """Return how many workers fit.

    Args:
        nodes: The total resources of each live node.
        required: The resources of one worker.
    """
    return sum(
        int(min(node.get(name, 0) / amount for name, amount in required.items() if amount) + 1e-6) for node in nodes
    )


def count_slots_beside_learner(nodes: Sequence[Resources], required: Resources, learner_gpus: float) -> float:
    """Return how many workers fit once the learner has its GPUs; infinity if it fits on no node, even an empty one.

    Args:
        nodes: The total resources of each live node.
        required: The resources of one worker.
        learner_gpus: Number of GPUs that the learner needs on one node.
    """
    displaced_counts = [
        count_slots([node], required) - count_slots([{**node, "GPU": node["GPU"] - learner_gpus}], required)
        for node in nodes
        if node.get("GPU", 0) >= learner_gpus
    ]
    return count_slots(nodes, required) - min(displaced_counts) if displaced_counts else math.inf
