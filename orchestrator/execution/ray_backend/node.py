"""Start and supervise Ray's processes on one machine, with the isolation that isolation.py describes."""

import contextlib
import dataclasses
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from lensloop.orchestrator.errors import InputError, RunError
from lensloop.orchestrator.execution.processes.subprocess_proxy import SubprocessProxy
from lensloop.orchestrator.execution.ray_backend.addresses import LOOPBACK, find_source_address, require_reachable_head
from lensloop.orchestrator.execution.ray_backend.isolation import (
    ISOLATION_ENVIRONMENT,
    build_authentication_environment,
    make_authentication_error,
    read_token,
)
from lensloop.simulators.user.environment import override_environment
from lensloop.simulators.user.results import ExitError

_AGENT_PORT_NAMES = (
    "dashboard_agent_listen_port",  # This agent runs jobs, so a node is ready once it listens.
    "runtime_env_agent_port",
    "metrics_agent_port",
    "metrics_export_port",
)
_STARTUP_TIMEOUT_ENVIRONMENT = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "600",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "600",
}
"""The Jobs API starts ten Python processes, which exceed Ray's timeouts of 60 s and 30 s on a busy machine."""
_MAX_TEMP_DIRECTORY_LENGTH = 25
"""Ray creates Unix sockets deep under its directory, and a socket's path is limited to 103 bytes."""


@dataclass(frozen=True)
class NodeOptions:
    """A node's addresses and resources. A resource that is None offers all that the machine has."""

    host: str | None = LOOPBACK
    """None uses this machine's address on the route to the head, or loopback for the head itself."""
    head_address: str | None = None
    """HOST:PORT of the head to join; None for the head itself."""
    port: int = 0
    jobs_port: int | None = None
    """None starts no Jobs API."""
    cpus: int | None = None
    gpus: int | None = None
    memory_bytes: int | None = None
    is_private: bool = False
    """Whether the node serves a single driver."""


class _NodeServer:
    """Ray's processes. This object lives in a supervised subprocess, so they exit when its owner does."""

    def __init__(self, options: NodeOptions, directory: Path) -> None:
        import ray._private.node
        from ray._common.utils import get_system_memory
        from ray._private.parameter import RayParams
        from ray._private.utils import write_ray_address

        ports = {} if options.is_private else _find_free_ports(options.host, _AGENT_PORT_NAMES)
        if options.is_private:
            _disable_agents()

        class IsolatedNode(ray._private.node.Node):
            def start_raylet(self, *arguments: Any, **keywords: Any) -> None:
                # Ray aborts if its agents take 15 s to write these files, as they do on a busy or cold shared disk.
                for name in _AGENT_PORT_NAMES:
                    cast(Any, ray._raylet).persist_port(self._session_dir, self._node_id, name, ports.get(name, -1))
                super().start_raylet(*arguments, **keywords)

            def start_api_server(self, **keywords: Any) -> None:
                if options.jobs_port is not None:
                    # This server queries metadata addresses, unless its HOME holds a cluster config.
                    (directory / "ray_bootstrap_config.yaml").write_text("{}")
                    with override_environment({"HOME": str(directory)}):
                        super().start_api_server(**keywords)

        parameters = cast(Any, RayParams)(  # Ray's annotations are wrong for two of these.
            node_ip_address=options.host,
            gcs_address=options.head_address,
            gcs_server_port=None if options.head_address else options.port,
            num_cpus=options.cpus,
            num_gpus=options.gpus,
            # By default Ray reserves a third for its object store, which holds little here.
            memory=options.memory_bytes or get_system_memory(),
            include_dashboard=options.jobs_port is not None,
            dashboard_host=options.host,
            dashboard_port=options.jobs_port,
            include_log_monitor=False,
            no_monitor=True,
            temp_dir=str(directory),
            **ports,
        )
        try:
            self._node = IsolatedNode(parameters, head=not options.head_address, shutdown_at_exit=False)
        except ray.exceptions.AuthenticationError:
            raise make_authentication_error(options.head_address) from None
        except Exception as error:
            # The cause is often only in Ray's logs, which are deleted with the directory.
            logs = [path.read_text(errors="replace") for path in directory.glob("session_latest/logs/*.err")]
            raise RunError("\n".join([f"Ray did not start: {error}", *(log[:600] for log in logs if log)])) from None
        # Without this file, a job would join the first cluster that it found among the machine's processes.
        write_ray_address(self.get_head_address(), str(directory))
        while (
            ports and not self._node.dead_processes() and not _is_listening(options.host, ports[_AGENT_PORT_NAMES[0]])
        ):
            time.sleep(0.1)

    def get_head_address(self) -> str:
        return self._node.gcs_address

    def wait_for_exit(self) -> str:
        """Return the name of the first of Ray's processes to exit."""
        while not (dead_processes := self._node.dead_processes()):
            time.sleep(1)
        return dead_processes[0][0]


def _disable_agents() -> None:
    """Skip the agents for jobs, runtime environments and metrics. A private node needs none, and starts sooner."""
    from ray._private import services

    start_process = services.start_ray_process

    def start_without_agents(command: list[str], *arguments: Any, **keywords: Any) -> Any:
        # Ray requires a process for each agent. This one ignores its arguments, and exits when Ray closes its input.
        command = [re.sub(r"^(--\w+_agent_command=).*", r"\1/bin/sh -c cat", argument) for argument in command]
        return start_process(command, *arguments, **keywords)

    vars(services)["start_ray_process"] = start_without_agents


def _find_free_ports(host: str | None, names: Sequence[str]) -> dict[str, int]:
    with contextlib.ExitStack() as servers:
        return {name: servers.enter_context(socket.create_server((host, 0))).getsockname()[1] for name in names}


def _is_listening(host: str | None, port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((host, port))


class Node:
    """Starts a Ray node without waiting for it.

    Args:
        options: Its addresses and resources.
        token: The cluster's authentication token.
    """

    def __init__(self, options: NodeOptions, token: str) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        # At Ray's default niceness of 15, any other program on the machine would starve the simulations.
        environment |= ISOLATION_ENVIRONMENT | build_authentication_environment(token) | {"RAY_worker_niceness": "0"}
        if options.is_private:
            environment["RAY_enable_metrics_collection"] = "0"
        else:
            environment = _STARTUP_TIMEOUT_ENVIRONMENT | environment
            # A job's entry point is looked up on PATH.
            environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment.get("PATH", "")])
        temp_directory = next(
            path
            for path in (os.environ.get("RAY_TMPDIR"), os.environ.get("TMPDIR"), "/tmp")
            if path and len(path) <= _MAX_TEMP_DIRECTORY_LENGTH and Path(path).is_dir()
        )
        self._process = SubprocessProxy(environment, temp_directory, grace=2.0)
        self._process.send(_NodeServer, options, self._process.scratch)

    def wait_until_ready(self) -> str:
        """Block until the node has started, and return the head's HOST:PORT."""
        try:
            self._process.receive()
            return self._process.call(_NodeServer.get_head_address.__name__)
        except (ExitError, ChildProcessError) as error:
            raise RunError(f"Ray did not start: {error}") from None

    def wait_for_failure(self) -> RunError:
        """Block until one of Ray's processes exits, and return an error that names it."""
        try:
            process_name = self._process.call(_NodeServer.wait_for_exit.__name__)
        except ExitError as error:
            return RunError(f"this node's Ray {error}")
        return RunError(f"Ray's {process_name} process exited, so this node is stopping")

    def terminate_processes(self) -> None:
        """Terminate Ray's processes without waiting. Thread-safe."""
        self._process.stop()

    def close(self, timeout: float = 0.0) -> None:
        """Terminate Ray's processes, and delete their files.

        Args:
            timeout: Maximum time to wait for that, in seconds.
        """
        self._process.close(timeout)


def serve_node(options: NodeOptions) -> None:
    """Run one node of a cluster until it is stopped, and print its address once it is ready.

    Args:
        options: Its addresses and resources.
    """
    if not (token := read_token()):
        raise InputError(
            "anyone who reaches a cluster's ports could run code on it, so it needs a token; on every node and client, "
            "set RAY_AUTH_TOKEN to one secret, such as the output of `openssl rand -hex 32`"
        )
    head_address = options.head_address
    if head_address:
        require_reachable_head(head_address)
    try:
        # Ray would take half a minute to give up on an unavailable port or address.
        host = socket.gethostbyname(options.host or (find_source_address(head_address) if head_address else LOOPBACK))
        for port in (0,) if head_address else (options.port, options.jobs_port or 0):
            socket.create_server((host, port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {options.host or LOOPBACK}: {error}; correct --host or the ports") from None
    node = Node(dataclasses.replace(options, host=host), token)
    try:
        address = node.wait_until_ready()
        suffix = "" if options.jobs_port is None else f", and takes jobs at http://{host}:{options.jobs_port}"
        print(f"This node has joined {address}" if head_address else f"The head is at {address}{suffix}", flush=True)
        raise node.wait_for_failure()
    finally:
        node.close(timeout=2.5)
