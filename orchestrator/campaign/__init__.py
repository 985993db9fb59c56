"""The only code that writes a run. The driver and the manual commands share it, and differ in who simulates."""

from lensloop.orchestrator.campaign.campaign import Campaign
from lensloop.orchestrator.campaign.history import read_simulated_priors, read_simulations, read_stored_config

__all__ = ["Campaign", "read_simulated_priors", "read_simulations", "read_stored_config"]
