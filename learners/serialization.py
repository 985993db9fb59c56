"""Conversion of a fit to the arrays and attributes of a stored round, and back."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from lensloop.learners.acquisition.rules import compute_log_disagreement
from lensloop.learners.compressors.crossfit import AlignedCompressor
from lensloop.learners.compressors.linear import Projection
from lensloop.learners.compressors.protocol import FittedCompressor
from lensloop.learners.compressors.quadratic import QuadraticForms
from lensloop.learners.compressors.robust import RobustProjection
from lensloop.learners.data.standardisation import Standardiser
from lensloop.learners.errors import LearnerError
from lensloop.learners.likelihood.corrections import get_member_network
from lensloop.learners.likelihood.ensemble import Ensemble, EnsembleLikelihood, Member
from lensloop.learners.numerics import cells
from lensloop.learners.numerics.basis import Basis, list_monomials
from lensloop.learners.posterior.fit import Fit
from lensloop.learners.posterior.held_out import serialize_held_out
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.learners.records import LabelledArray, Record
from lensloop.learners.settings import COMPRESSORS, Hyperparameters

INTERVAL_LEVELS = (0.025, 0.16, 0.5, 0.84, 0.975)
MAX_STORED_SAMPLES = 4000
"""Number of stored draws. Only the sampler's final round stores more, since it has no grid to draw from."""
SHARED_COMPRESSOR_ARRAYS = ("compressor_features", "compressor_units", "compressor_alignment")
"""Every other `compressor_*` array is an entry of `FittedCompressor.arrays()`, stacked over the folds."""


def serialize_fit(fit: Fit, temperature: float, is_final: bool) -> Record:
    """Return the posterior, compressor and ensemble of a fit, in their stored form.

    Args:
        fit: The fit to store.
        temperature: The acquisition temperature, for the array `grid_disagreement`.
        is_final: Whether this is the last round.
    """
    coordinates, estimate, members = fit.coordinates, fit.estimate, fit.likelihood.ensemble.members
    values = coordinates.space.append_derived(coordinates.to_parameters(fit.samples))
    stored_slice = slice(None) if is_final and estimate.method["name"] == "sampler" else slice(MAX_STORED_SAMPLES)
    grid_dims = ("member", "grid_x", "grid_y")[: estimate.mass.ndim]
    arrays: dict[str, LabelledArray] = {
        "samples": (("sample", "reported"), values[stored_slice]),
        "sample_member": (("sample",), fit.sample_indices[0][stored_slice].astype(np.uint8)),
        "grid_edges": (("grid_axis", "grid_edge"), _compute_physical_edges(fit)),
        "grid_mass": (grid_dims, estimate.mass.astype(np.float32)),
        "grid_disagreement": (grid_dims[1:], _compute_disagreement_map(fit, temperature)),
    }
    attrs = {
        "posterior": summarise_samples(coordinates.space.reported, values),
        "method": estimate.method["name"],
        "axes": list(coordinates.axes),
        "grid_axes": [coordinates.axes[axis] for axis in coordinates.grid_axes],
        "compressor": fit.model.cross_fit.compressors.name,
        "compressor_scores": fit.scores,
        "log_evidence": float(fit.likelihood.combine_members(estimate.log_evidence[:, None])[0]),
        "cheap_lead": fit.cheap_gain,
        "hyperparameters": {name: getattr(fit.context.task.learner, name) for name in Hyperparameters.model_fields},
        "members": [
            {
                "kind": m.kind,
                "weight": float(weight),
                "gain": m.gain,
                "log_evidence": float(z),
                "size": len(m.weights),
                "degrees_of_freedom": m.degrees_of_freedom,
            }
            for m, weight, z in zip(members, fit.shares, estimate.log_evidence, strict=True)
        ],
    }
    return Record(arrays | _serialize_compressor(fit) | _serialize_ensemble(fit) | serialize_held_out(fit), attrs)


def summarise_samples(names: Sequence[str], samples: np.ndarray) -> dict[str, dict[str, Any]]:
    """Return the attribute `posterior`: the `mean`, `std` and `quantiles` of each parameter.

    Args:
        names: The reported parameters.
        samples: (sample, name).
    """
    return {
        name: {
            "mean": float(column.mean()),
            "std": float(column.std()),
            "quantiles": np.quantile(column, INTERVAL_LEVELS).tolist(),
        }
        for name, column in zip(names, samples.T, strict=True)
    }


def _compute_physical_edges(fit: Fit) -> np.ndarray:
    logarithmic = fit.coordinates.is_logarithmic[fit.coordinates.grid_axes, None]
    return np.exp(fit.estimate.edges, where=logarithmic, out=fit.estimate.edges.copy())


def _compute_disagreement_map(fit: Fit, temperature: float) -> np.ndarray:
    """Return the acquisition density on the grid, with a maximum of 1. A marginal grid uses a temperature of 1."""
    mass, on_grid = fit.estimate.mass, fit.estimate.method["name"] == "grid"
    log_density = np.log(mass / cells.compute_cell_volumes(fit.estimate.edges) + 1e-300).reshape(len(mass), -1)
    log_disagreement = compute_log_disagreement(log_density, fit.shares, temperature if on_grid else 1.0)
    return np.exp(log_disagreement - log_disagreement.max()).reshape(mass.shape[1:]).astype(np.float32)


def _serialize_compressor(fit: Fit) -> dict[str, LabelledArray]:
    standardiser, folds = fit.training.standardiser, [fold.arrays() for fold in fit.model.cross_fit.compressors.folds]
    arrays: dict[str, LabelledArray] = {
        "compressor_features": (("kept",), standardiser.kept),
        "compressor_units": (("unit", "kept"), np.array([standardiser.centre, standardiser.scale, standardiser.knee])),
        "compressor_alignment": (("member", "summary_and_one", "summary"), fit.model.cross_fit.compressors.alignment),
    }
    for name in folds[0]:
        stacked = np.array([fold[name] for fold in folds])
        arrays[f"compressor_{name}"] = (("member", *(f"{name}_{axis}" for axis in range(1, stacked.ndim))), stacked)
    return arrays


def _serialize_ensemble(fit: Fit) -> dict[str, LabelledArray]:
    ensemble = fit.likelihood.ensemble
    members, basis = ensemble.members, ensemble.basis
    losses = np.full((len(members), max(len(member.history) for member in members)), np.nan, np.float32)
    for row, member in zip(losses, members, strict=True):
        row[: len(member.history)] = member.history
    return {
        "ensemble_frame": (("frame", "axis"), np.array([basis.centre, basis.scale, ensemble.zoom])),
        "ensemble_powers": (("monomial", "axis"), basis.powers.astype(np.uint8)),
        "ensemble_hinges": (("hinge", "hinge_field"), basis.hinges),
        "ensemble_mean": (("member", "term", "summary"), np.array([member.mean for member in members])),
        "ensemble_mean_error": (("term", "probe", "summary"), ensemble.mean_error),
        "ensemble_log_variance": (("variance_term", "summary"), ensemble.log_variance),
        "ensemble_whitening": (("member", "summary", "residual"), np.array([member.whitening for member in members])),
        "ensemble_weights": (("weight",), np.concatenate([member.weights for member in members])),
        "ensemble_observed": (("member", "summary"), fit.likelihood.observed),
        "losses": (("member", "look"), losses),
    }


def restore_likelihood(record: Record) -> EnsembleLikelihood:
    """Rebuild the ensemble's likelihood of the observation. This does not need the compressor.

    Args:
        record: The arrays and attributes of a stored round.
    """
    arrays, entries = {name: values for name, (_, values) in record.arrays.items()}, record.attrs["members"]
    (centre, scale, zoom), means = arrays["ensemble_frame"], arrays["ensemble_mean"]
    member_count, term_count, summary_count = means.shape
    if "ensemble_powers" in arrays:
        basis = Basis(centre, scale, arrays["ensemble_powers"].astype(int), arrays["ensemble_hinges"])
    else:
        # A round of release 0.1.0 has every monomial up to one degree, and no error of the mean.
        degree = next(n for n in itertools.count(1) if math.comb(len(centre) + n, n) >= term_count)
        basis = Basis(centre, scale, list_monomials(len(centre), degree))
    mean_error = arrays.get("ensemble_mean_error", np.zeros((term_count, 1, summary_count)))
    whitening = np.broadcast_to(arrays["ensemble_whitening"], (member_count, summary_count, summary_count))
    weights = np.split(arrays["ensemble_weights"], np.cumsum([entry["size"] for entry in entries])[:-1])
    sizes = summary_count, len(centre), record.attrs["hyperparameters"]["width"]
    members = [
        Member(
            entry["kind"],
            means[fold],
            whitening[fold],
            entry.get("degrees_of_freedom", math.inf),
            get_member_network(entry["kind"], *sizes) if entry["size"] else None,
            weights[fold],
            arrays["losses"][fold],
            entry["gain"],
        )
        for fold, entry in enumerate(entries)
    ]
    # A member's share of the posterior is its weight in the mixture times its evidence.
    log_weights = [math.log(entry["weight"] + 1e-300) - entry["log_evidence"] for entry in entries]
    ensemble = Ensemble(basis, zoom, arrays["ensemble_log_variance"], mean_error, members)
    return EnsembleLikelihood(ensemble, special.log_softmax(log_weights), arrays["ensemble_observed"])


@dataclass(frozen=True)
class RestoredFit:
    """A stored round's compressor and ensemble, which give the likelihood of any data vector.

    A data vector is in the simulator's units. In a round with the map network, it ends with that network's outputs.
    """

    coordinates: Coordinates
    standardiser: Standardiser
    compressor: AlignedCompressor
    likelihood: EnsembleLikelihood
    """The likelihood of the observation that the round was fitted to."""
    is_pooled: bool
    """Whether every member models the mean of the folds' summaries. In a round of release 0.1.0, each has its own."""

    @property
    def feature_count(self) -> int:
        """Length of a data vector."""
        return len(self.standardiser.constant)

    def compress(self, data: np.ndarray) -> np.ndarray:
        """Return the summaries that each member models, (member, row, summary).

        Args:
            data: One or more data vectors, (row, feature).

        Raises:
            LearnerError: If `data` has another shape, or a value that is not finite.
        """
        if data.ndim != 2 or not len(data) or data.shape[1] != self.feature_count:
            raise LearnerError(
                f"data has shape {data.shape}; expected one or more rows of {self.feature_count} features"
            )
        if not np.isfinite(data).all():
            row, feature = np.argwhere(~np.isfinite(data))[0]
            raise LearnerError(f"data[{row}, {feature}] is {data[row, feature]}; expected a finite number")
        summaries = self.compressor.compress_by_fold(self.standardiser(data))
        return np.broadcast_to(summaries.mean(0), summaries.shape) if self.is_pooled else summaries

    def make_likelihood(self, data_vector: np.ndarray) -> EnsembleLikelihood:
        """Return the members' likelihoods of a data vector, in the form that the grid and the sampler accept.

        Args:
            data_vector: The data vector, (feature,).
        """
        return replace(self.likelihood, observed=self.compress(data_vector[None])[:, 0])


def restore_fit(space: ParameterSpace, record: Record, observed: np.ndarray | None = None) -> RestoredFit:
    """Rebuild the standardiser, compressor and ensemble that `serialize_fit` stored.

    A store holds a compressor's arrays but not its code. A user's compressor is therefore restored only if it is a
    `Projection`, which is verified by reproducing the stored summaries of the observation.

    Args:
        space: The parameters and priors of that round.
        record: The arrays and attributes of a round that `learn_round` returned.
        observed: That round's observed data vector, (feature,), as stored. Required only for a user's compressor.

    Raises:
        LearnerError: If the round has no fit, or has a user's compressor that cannot be restored.
    """
    if "members" not in record.attrs:
        raise LearnerError("the round has only proposals; expected a round with a fit. Select a later round")
    arrays = {name: values for name, (_, values) in record.arrays.items()}
    map_outputs = arrays["cnn_observed"][0] if "cnn_observed" in arrays else np.empty(0)
    # A constant feature is the only kind whose posterior-predictive standard deviation is 0.
    is_constant = np.r_[arrays["prediction"][1] == 0, np.zeros(len(map_outputs), bool)]
    centre, scale, knee = arrays["compressor_units"]
    standardiser = Standardiser(arrays["compressor_features"], centre, scale, knee, is_constant)
    likelihood = restore_likelihood(record)
    compressor = _restore_compressor(arrays, record.attrs)
    fit = RestoredFit(Coordinates(space), standardiser, compressor, likelihood, "ensemble_powers" in arrays)
    if (name := fit.compressor.name) not in COMPRESSORS:
        if observed is None:
            raise LearnerError(
                f"observed is None; expected the observed data vector, to verify the compressor {name!r}"
            )
        summaries = fit.make_likelihood(np.r_[observed, map_outputs]).observed
        if not np.allclose(summaries, likelihood.observed, rtol=1e-6, atol=1e-9 * abs(likelihood.observed).max()):
            raise _make_compressor_error(name, "its matrix does not reproduce the stored summaries of the observation")
    return fit


def _restore_compressor(arrays: Mapping[str, np.ndarray], attrs: Mapping[str, Any]) -> AlignedCompressor:
    name, alignment = attrs["compressor"], arrays["compressor_alignment"]
    stacked = {
        key.removeprefix("compressor_"): values
        for key, values in arrays.items()
        if key.startswith("compressor_") and key not in SHARED_COMPRESSOR_ARRAYS
    }
    summary_count = alignment.shape[1] - 1
    if name not in COMPRESSORS:
        shapes = {key: values.shape[1:] for key, values in stacked.items()}
        if shapes != {"matrix": (len(arrays["compressor_features"]), summary_count)}:
            raise _make_compressor_error(name, f"its stored arrays have the shapes {shapes}")

    def restore_fold(fold: int) -> FittedCompressor:
        fold_arrays = {key: values[fold] for key, values in stacked.items()}
        if "weights" in fold_arrays:
            from lensloop.learners.compressors.neural import restore_neural_compressor  # It loads JAX.

            width = attrs["hyperparameters"]["width"]
            return restore_neural_compressor(fold_arrays, summary_count, len(attrs["axes"]), width)
        if "tail" in fold_arrays:
            return RobustProjection(**fold_arrays)
        return QuadraticForms(**fold_arrays) if "forms" in fold_arrays else Projection(**fold_arrays)

    return AlignedCompressor(name, [restore_fold(fold) for fold in range(len(alignment))], alignment)


def _make_compressor_error(name: str, cause: str) -> LearnerError:
    return LearnerError(
        f"learner.compressors: {name!r} cannot be restored, since {cause}; expected a compressor that returns a "
        "Projection. To compress other data vectors, refit with such a compressor or a built-in one"
    )
