"""Active-learning simulation orchestrator for weak-lensing cosmology. docs/api.md describes these names.

They load on first use, because every worker imports this package too.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lensloop.orchestrator.analysis.robustness import analyse as analyse
    from lensloop.orchestrator.analysis.robustness import compare as compare
    from lensloop.orchestrator.analysis.validation import validate as validate
    from lensloop.orchestrator.api import import_simulations as import_simulations
    from lensloop.orchestrator.api import propose as propose
    from lensloop.orchestrator.api import resume as resume
    from lensloop.orchestrator.api import run as run
    from lensloop.orchestrator.api import simulate as simulate
    from lensloop.orchestrator.campaign.blinding import unblind as unblind
    from lensloop.orchestrator.errors import BAD_INPUT as BAD_INPUT
    from lensloop.orchestrator.errors import FAILED_RUN as FAILED_RUN
    from lensloop.orchestrator.inspection import inspect as inspect
    from lensloop.orchestrator.interpret.combination import combine as combine
    from lensloop.orchestrator.interpret.components import components as components
    from lensloop.orchestrator.interpret.constraints import constraints as constraints
    from lensloop.orchestrator.interpret.overlay import read_samples as read_samples
    from lensloop.orchestrator.interpret.tension import tension as tension
    from lensloop.orchestrator.jobs import logs as logs
    from lensloop.orchestrator.jobs import stop as stop
    from lensloop.orchestrator.jobs import submit as submit
    from lensloop.orchestrator.results import Run as Run
    from lensloop.orchestrator.results import check as check
    from lensloop.orchestrator.results import export as export
    from lensloop.orchestrator.results import open as open
    from lensloop.orchestrator.results import status as status
    from lensloop.orchestrator.starter import init as init
    from lensloop.orchestrator.views.monitor import monitor as monitor
    from lensloop.orchestrator.views.report import report as report

_MODULES = {
    "analysis.robustness": ("analyse", "compare"),
    "analysis.validation": ("validate",),
    "api": ("run", "resume", "simulate", "propose", "import_simulations"),
    "campaign.blinding": ("unblind",),
    "errors": ("BAD_INPUT", "FAILED_RUN"),
    "inspection": ("inspect",),
    "interpret.combination": ("combine",),
    "interpret.components": ("components",),
    "interpret.constraints": ("constraints",),
    "interpret.overlay": ("read_samples",),
    "interpret.tension": ("tension",),
    "jobs": ("submit", "stop", "logs"),
    "results": ("Run", "open", "status", "check", "export"),
    "starter": ("init",),
    "views.monitor": ("monitor",),
    "views.report": ("report",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lensloop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lensloop.orchestrator.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "__version__"])
