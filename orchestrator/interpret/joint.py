"""A store's learned likelihood, for Cobaya. This module needs the `cobaya` extra."""

import keyword
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from cobaya.likelihood import Likelihood

from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.interpret.likelihood import read_likelihood
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.reader import open_reader


class StoreLikelihood(Likelihood):
    """`Run.likelihood` of the observation. It is zero outside the store's prior, where nothing was simulated."""

    store: str = ""
    rename: dict[str, str] | None = None
    """Cobaya's name for each of the store's parameters that has another, such as {"sigma_8": "sigma8"}."""

    def initialize(self) -> None:
        if not self.store:
            raise InputError("the lensloop likelihood needs the option `store`, with the path of a store")
        self._likelihood = read_likelihood(open_reader(self.store))
        self._names = list(_map_names(self._likelihood.names, self.rename).values())

    def get_requirements(self) -> dict[str, None]:
        # As requirements they may be sampled, or come from a theory code, as σ8 does.
        return dict.fromkeys(self._names)

    def logp(self, **_: Any) -> float:
        return float(self._likelihood.log_prob([self.provider.get_param(name) for name in self._names]))


def cobaya_info(store: Location, rename: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Return Cobaya's input for a store's likelihood and prior, without a sampler. It can be saved as YAML.

    Args:
        store: The store's location.
        rename: Cobaya's name for each store parameter that has a different one.
    """
    reader = open_reader(store)
    posterior, location = reader.read_posterior(), os.fspath(reader.store.location)
    names = _map_names(posterior.space.inferred, rename)
    params = {
        cobaya_name: {
            "prior": _convert_prior(posterior.space.priors[store_name]),
            "ref": {"dist": "norm", "loc": posterior.mean[store_name], "scale": posterior.std[store_name] / 10},
            "proposal": posterior.std[store_name] / 2,
            "latex": posterior.labels[posterior.names.index(store_name)],
        }
        for store_name, cobaya_name in names.items()
    }
    options = {"class": f"{__name__}.{StoreLikelihood.__name__}", "store": location, "rename": dict(rename or {})}
    priors = _build_correlation_prior(posterior.space, names) | _build_tabulated_priors(posterior.space, names)
    return {"likelihood": {"lensloop": options}, "params": params} | ({"prior": priors} if priors else {})


def _build_tabulated_priors(space: ParameterSpace, names: dict[str, str]) -> dict[str, str]:
    """Return an external prior for each `density` table of `space`. Cobaya multiplies it by a uniform prior."""
    return {
        f"{name}_density": f"lambda {name}: np.log(np.interp({name}, *{np.transpose(knots).tolist()}))"
        for store_name, name in names.items()
        if (knots := space.priors[store_name].density)
    }


def _build_correlation_prior(space: ParameterSpace, names: dict[str, str]) -> dict[str, Any]:
    """Return the external prior that turns the separate normal priors of `space` into a multivariate one."""
    rows = [index for index, name in enumerate(space.correlated) if name in names]
    if not rows:
        return {}
    normals = {names[name]: space.priors[name].normal for name in space.correlated if name in names}
    scores = ", ".join(f"({name} - {normal[0]!r}) / {normal[1]!r}" for name, normal in normals.items() if normal)
    excess = np.linalg.inv(space.correlation[np.ix_(rows, rows)]) - np.eye(len(rows))
    expression = f"-np.linalg.multi_dot([[{scores}], {excess.tolist()}, [{scores}]]) / 2"
    return {"correlations": f"lambda {', '.join(normals)}: {expression}"}


def _map_names(names: tuple[str, ...], rename: Mapping[str, str] | None) -> dict[str, str]:
    if unknown := set(rename or ()) - set(names):
        raise InputError(f"rename has {', '.join(sorted(unknown))}, but the store infers only {', '.join(names)}")
    renamed = {name: (rename or {}).get(name, name) for name in names}
    # Cobaya inserts parameter names into code that it evaluates.
    for store_name, cobaya_name in renamed.items():
        if not cobaya_name.isidentifier() or keyword.iskeyword(cobaya_name):
            raise InputError(
                f"{cobaya_name!r} is not a valid Cobaya parameter name; give {store_name!r} a Python name in rename"
            )
    return renamed


def _convert_prior(prior: Parameter) -> dict[str, Any]:
    """Return `prior` in Cobaya's format, which uses SciPy's parameterisation."""
    low, high = prior.support
    if prior.normal:
        mean, width = prior.normal
        return {"dist": "truncnorm", "loc": mean, "scale": width, "a": (low - mean) / width, "b": (high - mean) / width}
    return {"dist": "loguniform", "a": low, "b": high} if prior.log_uniform else {"min": low, "max": high}
