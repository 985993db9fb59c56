"""Run the learner on a cluster node that has a GPU."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from lensloop.orchestrator.errors import RunError
from lensloop.orchestrator.execution.learner import LearnerProcess, LearnerRequest
from lensloop.orchestrator.execution.limits import MAX_ATTEMPTS

logger = logging.getLogger("lensloop")


class RemoteLearner:
    """A `Learner` in a Ray actor, which starts at the first request and is replaced if it is lost.

    Args:
        ray_future: Resolves to the module `ray` once it is connected.
        cpus: Size of the learner's thread pools.
        gpus: Number of GPUs to reserve.
        request_gpus: Given if simulations use GPUs too. It takes the number of GPUs that the learner is waiting for,
            or 0 once it has them. The actor then ends with each request, so that simulations get its GPUs back.
    """

    def __init__(
        self, ray_future: Future[Any], cpus: int, gpus: float, request_gpus: Callable[[float], None] | None
    ) -> None:
        self._ray_future, self._cpus, self._gpus, self._request_gpus = ray_future, cpus, gpus, request_gpus
        self._actor: Any = None

    def run_request[Result](self, request: LearnerRequest[Result]) -> Result:
        """Return a request's result. Raise `RunError` if the actor is lost `MAX_ATTEMPTS` times.

        Args:
            request: The work to do.
        """
        ray = self._ray_future.result()
        for _ in range(MAX_ATTEMPTS):
            try:
                if not self._actor:
                    self._start_actor(ray)
                return ray.get(self._actor.run_request.remote(request))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError:
                self._actor = None
            finally:
                if self._request_gpus and self._actor and ray.is_initialized():
                    ray.kill(self._actor)
                    self._actor = None
        raise RunError(f"the learner's worker was lost {MAX_ATTEMPTS} times; check the GPU nodes, then resume")

    def _start_actor(self, ray: Any) -> None:
        if ray.cluster_resources().get("GPU", 0) < self._gpus:
            logger.warning("no node satisfies learner.gpus = %g; waiting for one to join", self._gpus)
        self._actor = ray.remote(num_cpus=0, num_gpus=self._gpus)(LearnerProcess).remote(self._cpus, self._gpus)
        if self._request_gpus:
            self._request_gpus(self._gpus)
            try:
                ray.get(self._actor.__ray_ready__.remote())
            finally:
                self._request_gpus(0)
