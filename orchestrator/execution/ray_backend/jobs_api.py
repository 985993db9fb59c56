"""Submit, stop and inspect jobs through Ray's Jobs API."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.ray_backend.isolation import (
    ISOLATION_ENVIRONMENT,
    import_isolated_ray,
    make_authentication_error,
    read_token,
)
from lensloop.simulators.user.environment import override_environment

_STORE_METADATA_KEY = "lensloop_store"


class JobsClient:
    """A connection to the Jobs API, from `connect_jobs_api`.

    Args:
        client: Ray's `JobSubmissionClient`.
        address: Its URL, for error messages.
    """

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address

    def submit_job(
        self, job_id: str, command: str, directory: Path, environment: Mapping[str, str], store: str
    ) -> None:
        """Start a job, and return without waiting for it.

        Args:
            job_id: An id that the cluster has never seen.
            command: The shell command to run.
            directory: Uploaded as the job's working directory.
            environment: Additional environment variables.
            store: The absolute location of the job's store, by which `find_job` can find it.
        """
        self._client.submit_job(
            entrypoint=command,
            submission_id=job_id,
            runtime_env={"working_dir": str(directory), "env_vars": {**ISOLATION_ENVIRONMENT, **environment}},
            metadata={_STORE_METADATA_KEY: store},
        )

    def find_job(self, name: str, store: str) -> str:
        """Return the id of the matching job that is running, or else of the latest.

        Args:
            name: What the user gave: a job's id or its store.
            store: `name` as an absolute location.
        """
        jobs = [
            job
            for job in self._client.list_jobs()
            if job.submission_id == name or (job.metadata or {}).get(_STORE_METADATA_KEY) == store
        ]
        if not jobs:
            raise InputError(f"{self._address} has no job {name}; expected the id that `submit` printed, or its store")
        return max(jobs, key=lambda job: (not job.status.is_terminal(), job.start_time or 0)).submission_id

    def stop_job(self, job_id: str) -> None:
        """Send SIGTERM to a job. Ray kills it 3 s later.

        Args:
            job_id: The job's id.
        """
        self._client.stop_job(job_id)

    def get_job_state(self, job_id: str) -> str:
        """Return a job's state in lower case, such as "running".

        Args:
            job_id: The job's id.
        """
        return self._client.get_job_status(job_id).value.lower()

    def get_job_logs(self, job_id: str) -> str:
        """Return what a job has printed so far.

        Args:
            job_id: The job's id.
        """
        return self._client.get_job_logs(job_id)


@contextlib.contextmanager
def connect_jobs_api(address: str) -> Iterator[JobsClient]:
    """Yield a client, and translate its errors within the block into `InputError`.

    Args:
        address: The URL of the Jobs API, such as http://HEAD:8265.
    """
    if not address.startswith(("http://", "https://")):
        raise InputError(f"invalid address {address!r}: expected the URL of the Jobs API, such as http://HEAD:8265")
    # Ray's client prefers this variable, and then RAY_ADDRESS, to the address that it is given.
    with import_isolated_ray(read_token()) as ray, override_environment({"RAY_API_SERVER_ADDRESS": address}):
        from ray.job_submission import JobSubmissionClient

        logging.disable(logging.INFO)  # Ray logs each upload.
        try:
            yield JobsClient(JobSubmissionClient(address), address)
        except ray.exceptions.AuthenticationError:
            raise make_authentication_error(address) from None
        except (OSError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"the Jobs API at {address} failed: {reason} Check the address and RAY_AUTH_TOKEN"
            ) from None
        finally:
            logging.disable(logging.NOTSET)
