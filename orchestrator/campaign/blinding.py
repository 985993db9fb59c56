"""Unblind a store, and check the preconditions of `learner.frozen`. `state.reader` applies the blinding itself."""

import getpass
import socket
import time
from typing import TYPE_CHECKING, Any

from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.reader import RunReader
from lensloop.orchestrator.state.records import read_config
from lensloop.storage.reader import Store
from lensloop.storage.writer import borrow_writer

if TYPE_CHECKING:
    from lensloop.orchestrator.config.resolved import ResolvedConfig


def unblind(store: Location) -> dict[str, Any]:
    """Unblind the current observation of `store`. Returns the manifest's entry: time, user, round and config."""
    opened = Store(store)
    if not RunReader(opened).is_blind:
        if opened.manifest.unblinded:
            return opened.manifest.unblinded[-1]
        raise InputError(f"{opened.location} is not blind; expected a store whose config has blind = true")
    with borrow_writer(opened) as writer:
        manifest, config = writer.manifest, read_config(writer)
        entry = {
            "time": time.time(),
            "by": f"{getpass.getuser()}@{socket.gethostname()}",
            "round": len(manifest.rounds) - 1,
            "config": config.index,
            "observation": config.observation_digest,
        }
        writer.update_manifest(unblinded=[*manifest.unblinded, entry])
    return entry


def find_mock_round(store: Store, inputs: ResolvedConfig, unproposed_count: int) -> int:
    """Return the index of the final round fitted to a mock, whose compressors `learner.frozen` reuses.

    Args:
        store: The store of the run on the mock.
        inputs: The new config, with the real observation.
        unproposed_count: The simulations of the new budget that no round has proposed.

    Raises:
        InputError: If there is no such round, or the new config would change the simulations, prior or learner.
    """
    reader, rounds, key = RunReader(store), store.manifest.rounds, f"{inputs.path}: learner.frozen"
    is_mock = [reader.get_config(entry["config"]).mock is not None for entry in rounds]
    final_rounds = [index for index, entry in enumerate(rounds) if is_mock[index] and not entry["size"]]
    if not final_rounds or not all(is_mock[: final_rounds[-1]]):
        raise InputError(f"{key} needs a store with a finished run on observation.mock, and no earlier observation")
    index = final_rounds[-1]
    if unproposed_count or rounds[index]["uses"] != store.manifest.rows:
        raise InputError(f"{key} allows no simulations beyond the mock's; keep its budget, or resume the mock first")
    # Parsing adds the keys that the release which wrote the store did not have.
    stored_config = parse_config(reader.get_config(rounds[index]["config"]).settings)
    requested, stored = inputs.config.model_dump(mode="json"), stored_config.model_dump(mode="json")
    mutable = {name: requested["learner"][name] for name in ("frozen", "cpus", "gpus")}
    if requested["parameters"] != stored["parameters"] or requested["learner"] != stored["learner"] | mutable:
        raise InputError(f"{key} needs the mock's [parameters] and [learner]; restore them, or refit the mock first")
    return index
