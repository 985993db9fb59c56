"""The exception that the learners raise for invalid input."""


class LearnerError(ValueError):
    """The prior, settings or simulations are invalid. The message gives the cause and the remedy."""
