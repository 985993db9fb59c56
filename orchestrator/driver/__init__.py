"""The event loop of a run: dispatch, validation of results, and progress."""
