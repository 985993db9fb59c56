"""The errors of a store. Each message names the cause and the remedy."""


class StoreError(ValueError):
    """The store is missing, in use or corrupt, or the location holds something else."""


class CorruptStoreError(StoreError):
    """The file `key` of the store at `location` is missing or fails its checksum. `remedy` defaults to `resume`."""

    def __init__(self, location: str, key: str, remedy: str = "") -> None:
        remedy = remedy or f"`lensloop resume {location}` repairs it"
        super().__init__(f"{location}: the file {key} is damaged or missing; {remedy}")


class WriteError(RuntimeError):
    """A write failed, as on a full disk. Everything committed before it is intact."""


class LeaseLostError(WriteError):
    """Another driver holds the lease of the store at `location`."""

    def __init__(self, location: str) -> None:
        super().__init__(f"{location}: another driver has taken over this store, so this one stops")
