"""The layout of GetDist, CosmoMC and Cobaya: weight, minus the log posterior, then the parameters.

GetDist's own loader is not used, since it writes a cache of each chain, and unpickles it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lensloop.storage.chains.chain import Chain, ChainError, ChainPart, SamplerKind, infer_sampler_kind
from lensloop.storage.chains.tables import Table, read_text
from lensloop.storage.chains.weights import reweight_parts

_CLASS_NAMES = {"omega_cdm", "100*theta_s", "100theta_s", "theta_s_100", "theta_s_1e2", "ln10^{10}A_s", "tau_reio"}
_COBAYA_NON_SAMPLERS = {"evaluate", "minimize"}


def has_class_names(names: Sequence[str]) -> bool:
    """Return whether a chain follows the naming convention of CLASS.

    Args:
        names: The chain's parameter names.
    """
    return not _CLASS_NAMES.isdisjoint(names)


def require_column_count(table: Table, names: Sequence[str], names_path: Path, extra_count: int) -> None:
    """Raise ChainError unless a table has one column per parameter, plus the sampler's own columns.

    Args:
        table: A file of samples.
        names: The parameter names.
        names_path: The file that lists them.
        extra_count: Number of the sampler's own columns.
    """
    if table.rows.shape[1] != len(names) + extra_count:
        raise ChainError(
            f"{table.path} has {table.rows.shape[1]} columns; expected {len(names) + extra_count}: the {len(names)} "
            f"parameters in {names_path.name} and {extra_count} of the sampler's. Use files of the same run"
        )


def build_weighted_parts(tables: Sequence[Table], names: Sequence[str], names_path: Path) -> tuple[ChainPart, ...]:
    """Return one part for each table in GetDist's layout.

    Args:
        tables: The files of samples.
        names: The parameter names.
        names_path: The file that lists them.
    """
    for table in tables:
        require_column_count(table, names, names_path, 2)
    return tuple(ChainPart(str(table.path), table.rows[:, 2:], table.rows[:, 0], -table.rows[:, 1]) for table in tables)


def read_paramnames(path: Path) -> tuple[dict[str, str], frozenset[str]]:
    """Return the LaTeX label of each name, and the names that an asterisk marks as derived.

    Args:
        path: A `.paramnames` file.
    """
    entries = [[*words, ""] for line in read_text(path).splitlines() if (words := line.split("#")[0].split(None, 1))]
    names = [name.removesuffix("*") for name, *_ in entries]
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise ChainError(f"{path} lists {duplicate!r} twice; expected distinct names: rename one")
    labels = {name: label.strip() for name, (_, label, *_) in zip(names, entries, strict=True)}
    return labels, frozenset(name[:-1] for name, *_ in entries if name.endswith("*"))


def read_getdist(source: str, tables: Sequence[Table], root: Path) -> Chain:
    """Build a chain from GetDist or CosmoMC files.

    Args:
        source: Identifies the chain in messages.
        tables: The files of samples.
        root: The path prefix of `.paramnames` and `.properties.ini`.
    """
    names_path, properties_path = Path(f"{root}.paramnames"), Path(f"{root}.properties.ini")
    labels, derived = read_paramnames(names_path)
    names = tuple(labels)
    parts = build_weighted_parts(tables, names, names_path)
    lines = read_text(properties_path).lower().replace(" ", "").split() if properties_path.exists() else []
    properties = dict(line.partition("=")[::2] for line in lines)
    kind = {"nested": SamplerKind.NESTED, "uncorrelated": SamplerKind.INDEPENDENT}.get(properties.get("sampler", ""))
    kind = kind or infer_sampler_kind(parts)
    if kind is SamplerKind.MCMC and properties.get("burn_removed", "").startswith("t"):
        kind = SamplerKind.PROCESSED
    parts = _remove_tempering(parts, names, properties.get("temperature"), properties_path)
    return Chain(source, "GetDist", kind, names, parts, derived, labels, has_class_names(names))


def has_cobaya_header(header: Sequence[str]) -> bool:
    """Return whether a table is Cobaya's output.

    Args:
        header: The column names.
    """
    return [name.lower() for name in header[:2]] == ["weight", "minuslogpost"]


def read_cobaya(source: str, tables: Sequence[Table], root: Path, header: Sequence[str]) -> Chain:
    """Build a chain from Cobaya's output.

    Args:
        source: Identifies the chain in messages.
        tables: The files of samples.
        root: The path prefix of `.updated.yaml` or `.input.yaml`, which are optional.
        header: The column names.
    """
    names = tuple(header[2:])
    parts = build_weighted_parts(tables, names, tables[0].path)
    info_path = Path(f"{root}.updated.yaml")
    info_path = info_path if info_path.exists() else Path(f"{root}.input.yaml")
    info = _read_info(info_path)
    params = {name: _coerce_mapping(entry) for name, entry in _coerce_mapping(info.get("params")).items()}
    samplers = _coerce_mapping(info.get("sampler"))
    if samplers and samplers.keys() <= _COBAYA_NON_SAMPLERS:
        raise ChainError(
            f"{source} is the output of Cobaya's {next(iter(samplers))} sampler, which draws no posterior samples; "
            "use an MCMC or nested sampler"
        )
    kind = SamplerKind.NESTED if {"polychord", "nautilus"} & samplers.keys() else infer_sampler_kind(parts)
    # `post` reweights a chain to temperature 1, and removes burn-in only with `skip`.
    if "mcmc" in samplers:
        kind = SamplerKind.PROCESSED if _coerce_mapping(info.get("post")).get("skip") else SamplerKind.MCMC
    temperature = None if "post" in info else _coerce_mapping(samplers.get("mcmc")).get("temperature")
    parts = _remove_tempering(parts, names, temperature, info_path)
    sampled = {name for name, entry in params.items() if entry.get("prior")} or {
        name for name in names if not name.lower().startswith(("chi2", "minuslogprior"))
    }
    labels = {name: str(entry["latex"]) for name, entry in params.items() if entry.get("latex")}
    uses_class = any("class" in str(name) for name in _coerce_mapping(info.get("theory"))) or has_class_names(names)
    return Chain(source, "Cobaya", kind, names, parts, frozenset(names) - sampled, labels, uses_class)


def _remove_tempering(
    parts: tuple[ChainPart, ...], names: Sequence[str], declared: Any, metadata_path: Path
) -> tuple[ChainPart, ...]:
    """Return `parts` reweighted to temperature 1. A measured temperature overrides the `declared` one."""
    try:
        default = float(declared or 1)
    except TypeError, ValueError, OverflowError:
        default = np.nan
    if not 0 < default < np.inf:
        raise ChainError(f"{metadata_path}: temperature is {declared!r}; expected a positive number")
    temperatures = [_measure_temperature(part, names) or default for part in parts]
    temperature = temperatures[0]
    for part, other in zip(parts, temperatures, strict=True):
        if not np.isclose(other, temperature, rtol=0.01):
            raise ChainError(
                f"{part.source} has temperature {other:.3g}, and {parts[0].source} has {temperature:.3g}; "
                "expected one temperature: move the file that belongs to another run"
            )
    if np.isclose(temperature, 1, rtol=1e-3):
        return parts
    # The rows sample the posterior to the power 1 / temperature, and store the logarithm of that.
    return reweight_parts(parts, [(temperature - 1) * part.log_posterior for part in parts])


def _measure_temperature(part: ChainPart, names: Sequence[str]) -> float | None:
    """Return (minuslogprior + chi2 / 2) / minuslogpost, or None if a column is absent or the ratio varies."""
    columns = dict(zip(map(str.lower, names), part.values.T, strict=True))
    if not {"minuslogprior", "chi2"} <= columns.keys():
        return None
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = (columns["minuslogprior"] + columns["chi2"] / 2) / -part.log_posterior
    if not (ratios := ratios[np.isfinite(ratios)]).size:
        return None
    low, median, high = np.quantile(ratios, [0.1, 0.5, 0.9])
    return float(median) if high - low < 0.01 * median else None


class _InertLoader(yaml.SafeLoader):
    """Loads Python objects and Cobaya's own tags as None."""


_InertLoader.add_multi_constructor("", lambda *_: None)


def _read_info(path: Path) -> dict[str, Any]:
    try:
        return _coerce_mapping(yaml.load(read_text(path), _InertLoader)) if path.exists() else {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # PyYAML passes on the errors of int and date.
        raise ChainError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _coerce_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
