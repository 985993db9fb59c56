"""Read the likelihood and the posterior of a store, or of one of its named analyses."""

from dataclasses import dataclass
from functools import cached_property

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.posterior.stored import Posterior
from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.learners.records import Record
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.state.analyses import BASELINE, AnalysisRecord, find_analysis
from lensloop.orchestrator.state.reader import RunReader


@dataclass(frozen=True, repr=False)
class Analysis:
    """One named analysis. Its attributes are read on first use, and raise `InputError` while the store is blind."""

    reader: RunReader
    record: AnalysisRecord

    def __repr__(self) -> str:
        return f"<Analysis {self.record.name!r} of {self.reader.store.location}>"

    @cached_property
    def space(self) -> ParameterSpace:
        """Its parameters and priors."""
        table = self.record.attrs.get("parameters")
        return parse_config({"parameters": table}).space if table else self.reader.config.space

    @cached_property
    def posterior(self) -> Posterior:
        """Its posterior."""
        self.reader.require_unblinded()
        path = self.record.path if self.record.changes_prior else self.record.fit_path
        return Posterior(self.space, *self.reader.store.record(path))

    @cached_property
    def likelihood(self) -> Likelihood:
        """Its likelihood, of the parameters that it infers."""
        self.reader.require_unblinded()
        return self.read_likelihood_unchecked()

    def read_likelihood_unchecked(self) -> Likelihood:
        """Return `likelihood` even if the store is blind. The caller must not show what it implies."""
        fit = Record(*self.reader.store.record(self.record.fit_path))
        return Likelihood(self.reader.config.space, fit, self.reader.read_observed(), self.space)


def read_likelihood(reader: RunReader) -> Likelihood:
    """Return the likelihood of the latest round of `reader`. A blind store refuses, since it implies the posterior."""
    return Analysis(reader, find_analysis(reader, BASELINE)).likelihood
