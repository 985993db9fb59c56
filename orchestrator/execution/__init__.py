"""Run simulations and the learner in other processes, behind the Protocols of protocol.py."""
