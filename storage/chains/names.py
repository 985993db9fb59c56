"""The physical quantity that each sampler's parameter names denote, and the relations between quantities."""

import difflib
import re
from collections.abc import Callable, Sequence

import numpy as np

from lensloop.storage.chains.chain import Chain, ChainError

COSMOSIS_SECTION = "cosmological_parameters--"
QUANTITIES = {
    "Ωm": "omegam omega0m om0",
    "σ8": "sigma8 sigma8input",
    "S8": "s8 s8input",
    "Ωb": "omegab",
    "Ωc": "omegac omegacdm",
    "Ωm h²": "omegamh2 ommh2",
    "Ωb h²": "omegabh2 ombh2",
    "Ωc h²": "omegach2 omch2",
    "Ωk": "omegak omk",
    "H0": "h0 hubble",
    "h": "h",
    "ns": "ns",
    "As": "as",
    "ln 10¹⁰As": "loga ln10^{10}as lnas1e10 log1e10as ln1010as",
    "τ": "tau taureio",
    "100 θMC": "theta thetamc100",
    "100 θs": "100*thetas 100thetas thetas100 thetas1e2",
    "w": "w w0 w0fld",
    "wa": "wa wafld",
    "Σmν": "mnu",
}
"""The spellings of each quantity, in lower case without underscores."""
RELATIONS: list[tuple[str, tuple[str, ...], Callable[..., np.ndarray]]] = [
    ("h", ("H0",), lambda hubble: hubble / 100),
    ("H0", ("h",), lambda h: 100 * h),
    *((f"Ω{x} h²", (f"Ω{x}", "h"), lambda omega, h: omega * h**2) for x in "mbc"),
    *((f"Ω{x}", (f"Ω{x} h²", "h"), lambda omega, h: omega / h**2) for x in "mbc"),
    ("S8", ("σ8", "Ωm"), lambda sigma_8, omega_m: sigma_8 * np.sqrt(omega_m / 0.3)),
    ("σ8", ("S8", "Ωm"), lambda s_8, omega_m: s_8 / np.sqrt(omega_m / 0.3)),
    ("ln 10¹⁰As", ("As",), lambda amplitude: np.log(1e10 * amplitude)),
    ("As", ("ln 10¹⁰As",), lambda logarithm: 1e-10 * np.exp(logarithm)),
]
"""Exact relations only: Ωm is not Ωb + Ωc where neutrinos have mass."""

_SPELLINGS = {spelling: key for key, spellings in QUANTITIES.items() for spelling in spellings.split()}
_PHYSICAL_DENSITIES = {"omega_m": "Ωm h²", "omega_b": "Ωb h²", "omega_c": "Ωc h²", "omega_cdm": "Ωc h²"}
"""The quantity that each of these names denotes in CLASS."""


def resolve_quantity(name: str, *, uses_class_names: bool = False, label: str = "") -> str:
    """Return the key of the quantity that a name denotes. An unknown name is its own key.

    Args:
        name: A parameter name. CosmoSIS's cosmological section is removed from it.
        uses_class_names: Whether a lower-case `omega_m` includes h², as in CLASS.
        label: The parameter's LaTeX label, which takes precedence over `uses_class_names`.
    """
    bare = name.lower().rpartition("--")[2] if "--" in name else name
    if "--" in name and not name.lower().startswith(COSMOSIS_SECTION):
        return name.lower()
    if name in _PHYSICAL_DENSITIES:
        # The case of omega in the label distinguishes Ωm from Ωm h² most reliably.
        small, capital = (omega in label for omega in (r"\omega", r"\Omega"))
        if small or re.search(r"h\^\{?2", label) or (not capital and (uses_class_names or name == "omega_cdm")):
            return _PHYSICAL_DENSITIES[name]
    # CosmoSIS calls H0 / 100 `h0`.
    return "h" if bare == "h0" else _SPELLINGS.get(bare.lower().replace("_", ""), bare)


class ColumnResolver:
    """Maps quantities to a chain's columns, or to relations that compute them from its columns."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.quantities = {
            name: resolve_quantity(name, uses_class_names=chain.uses_class_names, label=chain.labels.get(name, ""))
            for name in chain.names
        }
        self.derivations: dict[str, tuple[tuple[str, ...], Callable[..., np.ndarray]]] = {}
        self.column_indices: dict[str, int] = {}
        # A sampled `s_8_input` only approximates S8, so a derived S8 column takes precedence.
        for index, name in sorted(enumerate(chain.names), key=lambda column: column[1].lower().endswith("_input")):
            # CosmoSIS fills an extra output that no module set with NaN.
            if not all(np.isnan(part.values[:, index]).all() for part in chain.parts):
                self.column_indices.setdefault(self.quantities[name], index)
        for quantity, inputs, function in RELATIONS * 2:
            if quantity not in self and all(input_quantity in self for input_quantity in inputs):
                self.derivations[quantity] = (inputs, function)

    def __contains__(self, quantity: str) -> bool:
        return quantity in self.column_indices or quantity in self.derivations

    def compute_values(self, quantity: str, rows: np.ndarray) -> np.ndarray:
        """Return the values of one quantity, (row,).

        Args:
            quantity: Its key.
            rows: Rows of the chain, (row, column).
        """
        if quantity in self.column_indices:
            return rows[:, self.column_indices[quantity]]
        inputs, function = self.derivations[quantity]
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return function(*(self.compute_values(input_quantity, rows) for input_quantity in inputs))

    def get_name(self, quantity: str) -> str:
        """Return the name of the column that holds a quantity, or those of the columns that it is computed from.

        Args:
            quantity: Its key.
        """
        if quantity in self.column_indices:
            return self.chain.names[self.column_indices[quantity]]
        return " and ".join(self.get_name(input_quantity) for input_quantity in self.derivations[quantity][0])

    @property
    def sampled(self) -> list[str]:
        return [key for key, index in self.column_indices.items() if self.chain.names[index] not in self.chain.derived]

    def find_key(self, quantity: str, *, allow_missing_section: bool = False) -> str | None:
        """Return this chain's key for a quantity, or None. Names of unknown quantities match in any letter case.

        Args:
            quantity: A key from `resolve_quantity`.
            allow_missing_section: Whether the name may omit its CosmoSIS section. Otherwise
                `intrinsic_alignment_parameters--a` does not match another sampler's `A`.
        """
        if quantity in self or quantity in QUANTITIES:
            return quantity if quantity in self else None
        others = [key for key in self.column_indices if key not in QUANTITIES]
        matches = [
            key
            for key in others
            if quantity.lower() in (key.lower(), allow_missing_section and key.lower().rpartition("--")[2])
        ]
        if len(matches) > 1:
            raise ChainError(f"{quantity} is ambiguous in {self.chain.source}; write {' or '.join(matches)}")
        return matches[0] if matches else None


def resolve_parameter(requested_name: str, chains: Sequence[ColumnResolver]) -> list[str]:
    """Return each chain's key for a parameter.

    Args:
        requested_name: The name that the user gave, in any sampler's spelling.
        chains: The chains, which must all have the parameter.
    """
    spelled_quantities = {
        columns.quantities[requested_name] for columns in chains if requested_name in columns.quantities
    }
    interpretations = spelled_quantities or {resolve_quantity(requested_name)}
    if requested_name in _PHYSICAL_DENSITIES and _PHYSICAL_DENSITIES[requested_name] in spelled_quantities:
        # In a chain that lacks this spelling and does not follow CLASS, the name excludes h².
        interpretations |= {
            resolve_quantity(requested_name)
            for c in chains
            if requested_name not in c.quantities and not c.chain.uses_class_names
        }
    if len(interpretations) > 1:
        spellings = " or ".join(f"{QUANTITIES[key].split()[0]} for {key}" for key in sorted(interpretations))
        raise ChainError(
            f"{requested_name} is ambiguous: in MontePython and CLASS it is "
            f"{_PHYSICAL_DENSITIES[requested_name]}, and elsewhere "
            f"{_PHYSICAL_DENSITIES[requested_name].split()[0]}. Write {spellings}"
        )
    quantity = interpretations.pop()
    keys = []
    for columns in chains:
        if (key := columns.find_key(quantity, allow_missing_section=True)) is None:
            raise ChainError(_describe_missing_parameter(requested_name, quantity, columns))
        keys.append(key)
    return keys


def _describe_missing_parameter(requested_name: str, quantity: str, columns: ColumnResolver) -> str:
    source, names = columns.chain.source, columns.chain.names
    if quantity in columns.quantities.values():
        return f"{source}: the column for {requested_name} holds only NaN"
    if f"{quantity} h²" in columns.column_indices:
        return (
            f"{source} has no {requested_name} ({quantity}): its {columns.get_name(f'{quantity} h²')} is "
            f"{quantity} h², and it has no h or H0 to divide by"
        )
    matches = difflib.get_close_matches(requested_name, names, n=1)
    hint = f"did you mean {matches[0]}?" if matches else f"it has {', '.join(names[:40])}"
    return f"{source} has no parameter {requested_name}; {hint}"


def find_shared_parameters(chains: Sequence[ColumnResolver]) -> dict[str, list[str]]:
    """Return the default parameters in order of priority, as a mapping from name to each chain's key.

    Those that every chain sampled come first, then Ωm and σ8, then those that some chain sampled, then other
    cosmological ones. Other derived columns, such as χ², are excluded.

    Args:
        chains: The chains to compare.
    """
    sampled = [key for columns in chains for key in columns.sampled]
    sampled_by_all = [key for key in sampled if all(c.find_key(key) in c.sampled for c in chains)]
    known = [key for columns in chains for key in columns.column_indices if key in QUANTITIES]
    shared_keys: dict[str, list[str]] = {}
    for quantity in (*sampled_by_all, "Ωm", "σ8", *sampled, *known):
        keys = [key for columns in chains if (key := columns.find_key(quantity))]
        names = [c.get_name(key) for c, key in zip(chains, keys, strict=False) if key in c.column_indices]
        if len(keys) == len(chains) and names and keys not in shared_keys.values():
            shared_keys[quantity if names[0] in shared_keys else names[0]] = keys
    return shared_keys
