"""Check, in the driver, that all simulations of a store have read the same content from each file."""

from collections.abc import Mapping

from lensloop.simulators.user.digests import MODIFIED_DURING_CALL, is_same_content
from lensloop.simulators.user.sources import Dependencies, Sources


class DependencyLedger:
    """The first content that a simulation reads from a file is the only one that later simulations may read."""

    def __init__(self, sources: Sources) -> None:
        """Start from the hashes and dependencies of `sources`."""
        self._sources = sources
        self._digests = {name: digest for name, digest in sources.hashes.items() if name not in sources.optional}
        for digests in sources.dependencies.values():
            self._digests |= digests
        self.changed_names: set[str] = set()
        """The files for which `accept` has refused a simulation."""

    @property
    def dependencies(self) -> Dependencies:
        return self._sources.dependencies

    def accept(self, dependencies: Mapping[str, Mapping[str, str]] | None) -> bool:
        """Record one simulation's `dependencies` and return True, or return False if one has changed."""
        if not dependencies:
            return True
        entries = [(stage, name, digest) for stage, digests in dependencies.items() for name, digest in digests.items()]
        changed_names = {
            name
            for _, name, digest in entries
            if digest == MODIFIED_DURING_CALL or not is_same_content(self._digests.get(name, digest), digest)
        }
        self.changed_names |= changed_names
        if changed_names:
            return False
        if any(name not in self.dependencies.get(stage, ()) for stage, name, _ in entries):
            self._sources = self._sources.with_dependencies(dependencies)
            self._digests |= {name: digest for _, name, digest in entries}
        return True

    def describe_changes(self, location: str) -> str:
        """Return the error message for `changed_names`, for the store at `location`."""
        return (
            f"{', '.join(sorted(self.changed_names))} changed during the run, and the simulator reads it; the results "
            f"made from the new content were discarded. Restore it and run `lensloop resume {location}`, or start a "
            "new store. If no result can change, add --same-simulator"
        )
