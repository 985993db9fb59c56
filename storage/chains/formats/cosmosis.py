"""CosmoSIS text output: named columns, with the sampler's settings in comments above and below the rows."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lensloop.storage.chains.chain import Chain, ChainError, SamplerKind, compute_order_correlation
from lensloop.storage.chains.formats.named_columns import read_named_columns
from lensloop.storage.chains.tables import Table
from lensloop.storage.chains.weights import is_weight_name

_SAMPLER_KINDS = {
    **dict.fromkeys(("emcee", "zeus", "kombine", "metropolis", "pymc", "nuts"), SamplerKind.MCMC),
    **dict.fromkeys(("multinest", "polychord", "nautilus", "dynesty"), SamplerKind.NESTED),
    **dict.fromkeys(("apriori", "pmc", "poco", "pocomc"), SamplerKind.INDEPENDENT),
}
_SAMPLERS_WITH_FOOTER = ("multinest", "polychord", "nautilus")
"""These end their file with `nsample`, the number of samples."""
_NON_SAMPLERS = {"test", "grid", "gridmax", "snake", "star", "list", "fisher", "maxlike", "pmaxlike", "minuit"}


def read_cosmosis(source: str, tables: Sequence[Table], header: Sequence[str]) -> Chain:
    """Build a chain from CosmoSIS output.

    Args:
        source: Identifies the chain in messages.
        tables: The files, which have the same columns.
        header: The column names.
    """
    sampler = tables[0].settings.get("sampler", "")
    for table in tables:
        if (other := table.settings.get("sampler", sampler)) != sampler:
            raise ChainError(
                f"{table.path} has sampler={other}, and {tables[0].path} has sampler={sampler}; "
                "move the file that belongs to another run"
            )
    if sampler in _NON_SAMPLERS:
        raise ChainError(
            f"{source} is the output of CosmoSIS's {sampler} sampler, which draws no posterior samples; "
            "use an MCMC or nested sampler"
        )
    lower_names, warnings = [name.lower() for name in header], []
    if sampler in _SAMPLERS_WITH_FOOTER:
        selections = [_select_final_dump(table, lower_names) for table in tables]
        tables, warnings = [table for table, _ in selections], [warning for _, warning in selections if warning]
    # The importance sampler's weights multiply those of its input chain, whose column may have the same name.
    chain = read_named_columns(source, tables, header, multiply_weights=sampler == "importance")
    has_weights = any(map(is_weight_name, header))
    for table, part in zip(tables, chain.parts, strict=False):
        if sampler in _SAMPLERS_WITH_FOOTER and "nsample" not in table.settings:
            total, tail = part.weights.sum(), part.weights[-max(len(part.weights) // 20, 1) :].sum()
            # A complete run has normalised weights, or has passed the posterior's bulk.
            if abs(total - 1) > 1e-3 and tail > 0.01 * total:
                raise ChainError(
                    f"{table.path} has no `nsample` footer, and its last 5% of rows hold {tail / total:.0%} of the "
                    "weight: it is truncated, or its run has not finished. Copy it again when the run has finished"
                )
            warnings.append(f"{table.path} has no `nsample` footer, but its weights are those of a complete run")
    posterior_error = "" if _SAMPLER_KINDS.get(sampler) is SamplerKind.MCMC else chain.posterior_error
    if sampler == "apriori":
        posterior_error = (
            f"{source} is the output of CosmoSIS's apriori sampler, which draws from the prior; expected posterior "
            "samples. Use it only as --prior"
        )
    elif sampler and sampler not in _SAMPLER_KINDS and not has_weights and "tempered_post" not in lower_names:
        posterior_error = (
            f"{source} has sampler={sampler}; expected one of {', '.join(_SAMPLER_KINDS)}, or a weight column. "
            "If its rows are posterior samples, delete the `#sampler` line"
        )
    varied_count = _get_integer_setting(tables[0], "n_varied")
    # Varied parameters come first, and the extra outputs follow in upper case.
    derived = chain.names[varied_count:] if varied_count else [n for n in chain.names if "--" in n and n.isupper()]
    return replace(
        chain,
        format_name=f"CosmoSIS {sampler}".strip(),
        kind=_SAMPLER_KINDS.get(sampler, chain.kind),
        parts=tuple(
            replace(part, walker_count=_get_integer_setting(tables[0], "walkers") or 1) for part in chain.parts
        ),
        derived=chain.derived.union(derived),
        warnings=(*chain.warnings, *warnings),
        posterior_error=posterior_error,
    )


def _select_final_dump(table: Table, lower_names: list[str]) -> tuple[Table, str]:
    """Return the rows of `table` that are the sampler's result, and a warning or "".

    Older versions append the whole state at each update, so that only the last `nsample` rows are the result.
    """
    rows, sample_count = table.rows, _get_integer_setting(table, "nsample")
    if sample_count > len(rows):
        raise ChainError(
            f"{table.path} is truncated: nsample={sample_count}, but it has {len(rows)} rows; copy it again"
        )
    if sample_count in (0, len(rows)):
        return table, ""
    mismatch = f"{table.path} has {len(rows)} rows, but its footer has nsample={sample_count}"
    if (index := next((lower_names.index(n) for n in ("like", "post") if n in lower_names), None)) is not None:
        log_likelihood, start = rows[:, index], len(rows) - sample_count
        # Each dump starts again from the lowest likelihood.
        previous = log_likelihood[max(start - sample_count, 0) : start]
        first = np.median(log_likelihood[start : start + 5])
        if first < min(np.median(previous), np.median(previous[-5:])):
            return replace(table, rows=rows[start:]), ""
        parameters = rows[:, ["--" in name for name in lower_names]]
        if compute_order_correlation(log_likelihood) > 0.95 and len(np.unique(parameters, axis=0)) > 0.995 * len(rows):
            return table, f"{mismatch}; all rows are used, since they form one run in order of likelihood"
    raise ChainError(
        f"{mismatch}, and its last {sample_count} rows are not a complete run; "
        "set nsample to the number of rows in the sampler's last dump"
    )


def _get_integer_setting(table: Table, key: str) -> int:
    """Return the setting `key` of `table`, or 0 if it is absent or not an integer."""
    value = table.settings.get(key, "")
    return int(value) if re.fullmatch(r"\d{1,18}", value) else 0
