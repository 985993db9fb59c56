"""Tables whose header names the columns, such as the CSV files of anesthetic, dynesty and pandas."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lensloop.storage.chains.chain import (
    Chain,
    ChainError,
    ChainPart,
    SamplerKind,
    compute_order_correlation,
    infer_sampler_kind,
)
from lensloop.storage.chains.tables import Table
from lensloop.storage.chains.weights import (
    compute_column_weights,
    compute_nested_weights,
    is_complete_nested_run,
    is_index_name,
    is_weight_name,
    normalise_name,
    reweight_parts,
)

_LOG_POSTERIORS = ("post", "logpost", "logposterior", "lnpost", "logprob", "lnprob", "logp", "lnp", "lp")
_LOG_LIKELIHOODS = ("like", "logl", "loglike", "loglikelihood", "lnl", "lnlike", "lnlikelihood")
_LOG_DENSITY_FACTORS = dict.fromkeys(_LOG_POSTERIORS + _LOG_LIKELIHOODS, 1.0) | {"minuslogpost": -1.0, "chi2": -0.5}
_DROPPED_COLUMNS = {"post", "like", "prior", "oldpost", "oldlike", "oldprior", "temperedpost"}
_NESTED_COLUMNS = {"loglbirth", "nlive", "logvol", "logx"}
_DIAGNOSTIC_COLUMNS = {*_LOG_DENSITY_FACTORS, *_NESTED_COLUMNS, "logz", "logzerr", "logprior", "lnprior"}
_CHAIN_ID_COLUMNS = {f"{noun}{suffix}" for noun in ("chain", "walker") for suffix in ("", "id", "index", "idx")}
_TEMPERATURE_COLUMNS = {"temperature", "temp", "t", "beta", "betas", "inversetemperature"}
_MAX_TEMPERATURE_COUNT = 64
_MIN_ROWS_PER_GROUP = 20


def read_named_columns(
    source: str, tables: Sequence[Table], header: Sequence[str], *, multiply_weights: bool = False
) -> Chain:
    """Build a chain from tables with a header.

    Args:
        source: Identifies the chain in messages.
        tables: The files, which have the same columns.
        header: The column names.
        multiply_weights: Whether several weight columns are factors of the weight.
    """
    keys = [name if "--" in name else normalise_name(name) for name in header]
    tables, warnings = _select_unit_temperature(tables, header, keys)
    arrays = [table.rows for table in tables]
    weights = compute_column_weights(source, header, arrays, multiply=multiply_weights)
    has_weights = any(map(is_weight_name, header))
    likelihood_index = next((keys.index(key) for key in _LOG_LIKELIHOODS if key in keys), None)
    if not has_weights and "loglbirth" in keys and likelihood_index is not None:
        contours = [rows[:, [likelihood_index, keys.index("loglbirth")]].T for rows in arrays]
        # Resampled posterior points keep their birth contours, but are equally weighted.
        if all(is_complete_nested_run(*pair) for pair in contours):
            weights, has_weights = [compute_nested_weights(*pair) for pair in contours], True
    kept = [i for i, name in enumerate(header) if not is_weight_name(name) and keys[i] not in _DROPPED_COLUMNS]
    names = tuple(header[index] for index in kept)
    derived = frozenset(header[i] for i in kept if keys[i] in _DIAGNOSTIC_COLUMNS or is_index_name(header[i]))
    density_key = next((key for key in _LOG_DENSITY_FACTORS if key in keys), None)
    parts = tuple(
        ChainPart(
            str(table.path),
            table.rows[:, kept],
            table_weights,
            _LOG_DENSITY_FACTORS[density_key] * table.rows[:, keys.index(density_key)]
            if density_key
            else np.zeros(len(table_weights)),
        )
        for table, table_weights in zip(tables, weights, strict=True)
    )
    kind = SamplerKind.NESTED if has_weights and _NESTED_COLUMNS & set(keys) else infer_sampler_kind(parts)
    posterior_error = ""
    if "temperedpost" in keys and "post" in keys:
        log_factors = [rows[:, keys.index("post")] - rows[:, keys.index("temperedpost")] for rows in arrays]
        if not has_weights:
            parts = reweight_parts(parts, [np.nan_to_num(factor, nan=-np.inf) for factor in log_factors])
        elif max(np.ptp(factor[np.isfinite(factor)]) for factor in log_factors) > 0.01:
            raise ChainError(
                f"{source}: `tempered_post` differs from `post`, and the weights may refer to either; "
                "multiply them by exp(post - tempered_post) if needed, then delete `tempered_post`"
            )
    elif not has_weights:
        longest = max(parts, key=lambda part: len(part.weights))
        posterior_error = _check_unweighted_part(longest, longest.values[:, [name not in derived for name in names]])
    if not re.fullmatch(r"1(\.0*)?", temperature := tables[0].settings.get("temperature", "1")):
        raise ChainError(
            f"{source} declares temperature={temperature}; expected 1. Reweight the rows to temperature 1, "
            "then delete that comment"
        )
    id_indices = [index for index, name in enumerate(names) if normalise_name(name) in _CHAIN_ID_COLUMNS]
    if id_indices and kind is not SamplerKind.NESTED:
        parts = tuple(piece for part in parts for piece in _split_by_id(part, names, id_indices))
    return Chain(source, "table", kind, names, parts, derived, warnings=warnings, posterior_error=posterior_error)


def _select_unit_temperature(
    tables: Sequence[Table], header: Sequence[str], keys: Sequence[str]
) -> tuple[Sequence[Table], tuple[str, ...]]:
    """Return `tables` without the rows that parallel tempering drew at other temperatures, and a warning if any."""
    for index in (index for index, key in enumerate(keys) if key in _TEMPERATURE_COLUMNS):
        column = np.concatenate([table.rows[:, index] for table in tables])
        ladder = np.unique(column)
        if not 1 < len(ladder) <= min(_MAX_TEMPERATURE_COUNT, len(column) / _MIN_ROWS_PER_GROUP):
            continue
        is_inverse = keys[index] not in ("temperature", "temp", "t")
        if ladder[-1 if is_inverse else 0] != 1:
            raise ChainError(
                f"{tables[0].path}: column {header[index]!r} has {len(ladder)} distinct values, as the temperature in "
                "parallel tempering does; keep only the rows of temperature 1, or rename the column"
            )
        selected = [replace(table, rows=table.rows[table.rows[:, index] == 1]) for table in tables]
        warning = f"{tables[0].path}: only the rows with {header[index]} = 1 are used; the others are tempered"
        return [table for table in selected if len(table.rows)], (warning,)
    return tables, ()


def _check_unweighted_part(part: ChainPart, sampled: np.ndarray) -> str:
    """Test whether equally weighted rows can be posterior samples. `sampled` is (row, sampled parameter).

    Returns:
        The error for rows that can only be prior samples, or "".

    Raises:
        ChainError: The rows are the dead points of a nested sampler.
    """
    log_posterior = part.log_posterior[np.isfinite(part.log_posterior)]
    if len(log_posterior) < 5 * _MIN_ROWS_PER_GROUP:
        return ""
    # In a Gaussian posterior of d parameters, the deficit of the log posterior follows Gamma(d / 2).
    expected_std = np.sqrt(max(sampled.shape[1], 1) / 2)
    if abs(compute_order_correlation(log_posterior)) > 0.95:
        low, median = log_posterior.max() - np.quantile(log_posterior, [0.1, 0.5])
        is_nested = median < 0.1 * low or log_posterior.std() > 1.5 * expected_std + 1
    else:
        widths = [np.ptp(np.quantile(rows, [0.25, 0.75], axis=0), axis=0) for rows in np.array_split(sampled, 4)]
        is_nested = np.all([earlier > 1.5 * later for earlier, later in pairwise(widths)], axis=0).any()
    if is_nested:
        raise ChainError(
            f"{part.source}: the rows contract towards the peak, as the dead points of nested sampling do, but no "
            "column holds weights; name that column `weight` or `log_weight`, or add a `weight` column of ones if the "
            "rows are equally weighted posterior samples"
        )
    spread = np.ptp(np.quantile(log_posterior[-len(log_posterior) // 4 :], [0.25, 0.75]))
    if spread <= (limit := 10 + 3 * expected_std):
        return ""
    return (
        f"{part.source}: the log posterior has an interquartile range of {spread:.3g} nats; expected at most "
        f"{limit:.3g} for posterior samples. The rows may be prior draws or a grid: add a `weight` column, or use the "
        "file only as --prior"
    )


def _split_by_id(part: ChainPart, names: Sequence[str], id_indices: list[int]) -> list[ChainPart]:
    """Return one part for each distinct value of the columns `id_indices`, which number chains or walkers."""
    ids, inverse, counts = np.unique(part.values[:, id_indices], axis=0, return_inverse=True, return_counts=True)
    if np.median(counts) < _MIN_ROWS_PER_GROUP:
        return [part]
    groups = np.split(np.argsort(inverse, kind="stable"), np.cumsum(counts)[:-1])
    labels = (", ".join(f"{names[i]} {value:g}" for i, value in zip(id_indices, row, strict=True)) for row in ids)
    return [replace(part[rows], source=f"{part.source} ({label})") for rows, label in zip(groups, labels, strict=True)]
