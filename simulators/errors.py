"""The exception that simulators raise for invalid input."""


class SimulatorError(ValueError):
    """Invalid input. The message gives the file or key, the value received, the value expected and a remedy."""
