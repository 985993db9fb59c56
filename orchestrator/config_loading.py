"""Load a config: read the files that it names, collect its simulator's sources, and simulate its mock."""

import dataclasses
import logging
import math
import operator
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lensloop.orchestrator.config.candidates import read_candidates
from lensloop.orchestrator.config.cnn_memory import require_cnn_inputs_fit_memory
from lensloop.orchestrator.config.parsing import parse_config, read_config_text
from lensloop.orchestrator.config.python_values import ValueConverter
from lensloop.orchestrator.config.resolved import ResolvedConfig, prefix_errors
from lensloop.orchestrator.config.schema.simulator import CommandSettings, PythonSettings, SuiteSettings
from lensloop.orchestrator.config.seeds import generate_mock_seed
from lensloop.orchestrator.config.suite_table import read_suite_table, remove_mock_row
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.processes.worker import open_simulator_process
from lensloop.orchestrator.execution.single import simulate_point
from lensloop.orchestrator.formatting.labels import find_latex_error
from lensloop.simulators.io.arrays import require_file
from lensloop.simulators.io.covariance import read_covariance
from lensloop.simulators.io.text import read_vector
from lensloop.simulators.io.two_point import is_two_point_location, read_two_point_vector
from lensloop.simulators.runner import create_survey_simulator
from lensloop.simulators.settings import ExternalSettings, RenderSettings
from lensloop.simulators.user.command import check_command, find_command_files, require_output_field
from lensloop.simulators.user.discovery import SourceFileSet, find_declared_files
from lensloop.simulators.user.function import find_function_files
from lensloop.simulators.user.results import COORDINATE_REMEDY, find_coordinates, may_hold_coordinates
from lensloop.simulators.user.sandbox.in_memory import is_in_memory_target
from lensloop.simulators.user.sources import Sources
from lensloop.simulators.user.templates import find_template_files, read_template

logger = logging.getLogger("lensloop")

type ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
"""A TOML file, or its tables, whose paths are then relative to the working directory."""


def load_config(source: ConfigSource, *, runs_here: bool = True, for_run: bool = True) -> ResolvedConfig:
    """Read a config and its files. No simulation is run.

    Args:
        source: The config.
        runs_here: Whether the simulator's programs and modules must exist on this machine.
        for_run: Whether an observation and a budget are required; if not, a simulator is.
    """
    if not isinstance(source, Mapping):
        return _resolve_config(read_config_text(Path(source)), Path(source), {}, runs_here, for_run)
    with tempfile.TemporaryDirectory() as directory:
        converter = ValueConverter(Path(directory))
        with prefix_errors("config"):
            tables = converter.convert_value(source)
        try:
            resolved = _resolve_config(tables, Path("config"), converter.functions, runs_here, for_run)
        except InputError as error:
            raise InputError(converter.replace_paths(str(error))) from None
    return dataclasses.replace(resolved, config=parse_config(converter.replace_paths(tables)))


def _resolve_config(
    content: str | Mapping[str, Any], path: Path, functions: Mapping[str, bytes], runs_here: bool, for_run: bool
) -> ResolvedConfig:
    text = content if isinstance(content, str) else ""
    with prefix_errors(str(path)):
        config = parse_config(content)
        for name, latex in config.space.latex.items():
            if problem := find_latex_error(latex):
                raise InputError(f"parameters.{name}.latex is {latex!r}, which Matplotlib cannot draw: {problem}")
        for table in ("observation", "budget") if for_run else ("simulator",):
            if getattr(config, table) is None:
                raise InputError(f"{table} is missing; add that table")
        path = Path(os.path.abspath(path))  # noqa: PTH100  (a linked config's files lie beside the link)
        resolved = collect_sources(
            ResolvedConfig(config, str(path), text, Sources(str(path.parent), functions=functions)), runs_here=runs_here
        )
        if config.observation and config.observation.feature_names is not None:
            resolved = _load_feature_names(resolved, config.observation.feature_names)
        if isinstance(config.simulator, SuiteSettings):
            resolved = _load_suite(resolved, config.simulator, runs_here)
        if isinstance(config.simulator, RenderSettings):
            resolved = _load_survey(resolved, for_run and not (config.observation and config.observation.survey_only))
        if for_run and config.observation:
            if config.observation.mock is not None:
                resolved.resolve_point(config.observation.mock, "observation.mock")
            elif config.observation.vector is not None:
                resolved = _load_vector(resolved, path.parent / config.observation.vector)
            resolved = _load_learner_inputs(resolved)
    return resolved


def collect_sources(resolved: ResolvedConfig, *, runs_here: bool) -> ResolvedConfig:
    """Return a copy of a config with its simulators' files as they are now.

    Args:
        resolved: The config.
        runs_here: Whether the simulators' programs and modules must exist on this machine.
    """
    simulator_files, summary_files = _find_files(resolved, "simulator", runs_here)
    cheap_files = operator.or_(*_find_files(resolved, "cheap_simulator", runs_here))
    if not (file_set := simulator_files | summary_files | cheap_files).names:
        return resolved
    # A script may name the config or the observation, and those may change.
    mutable_names = {
        Path(resolved.path).name,
        os.path.normpath(getattr(resolved.config.observation, "vector", None) or "."),
    }
    optional = file_set.optional | (file_set.bundled & mutable_names)
    sources = Sources.collect(
        Path(resolved.path).parent, SourceFileSet(file_set.required - mutable_names, optional, file_set.bundled)
    )
    return dataclasses.replace(
        resolved,
        sources=dataclasses.replace(sources, functions=resolved.sources.functions),
        summary_files=tuple(sorted(summary_files.required - simulator_files.required - mutable_names)),
        cheap_files=tuple(
            sorted(cheap_files.required - simulator_files.required - summary_files.required - mutable_names)
        ),
    )


def simulate_mock_observation(resolved: ResolvedConfig) -> ResolvedConfig:
    """Return `resolved` with its observation, which is simulated on this machine if it is a pending mock."""
    if resolved.observed is not None:
        return resolved
    assert resolved.config.observation and resolved.config.observation.mock is not None
    params = resolved.resolve_point(resolved.config.observation.mock, "observation.mock")
    outcome = simulate_point(resolved.simulator_spec, params, generate_mock_seed(resolved.config.seed))
    if outcome.summary is None:
        reason = f"{outcome.message}\n{outcome.output}".rstrip()
        raise InputError(f"{resolved.path}: observation.mock: the simulator fails there: {reason}")
    if not isinstance(resolved.config.simulator, RenderSettings) and may_hold_coordinates(outcome.summary):
        # With a mock, no observed length contradicts a misread table. A second seed settles it.
        other_summary = simulate_point(
            resolved.simulator_spec, params, generate_mock_seed(resolved.config.seed) ^ 1
        ).summary
        if other_summary is not None and (location := find_coordinates(outcome.summary, other_summary)):
            raise InputError(
                f"{resolved.path}: the simulator returned shape {outcome.summary.shape}, "
                f"and {location} is the same for two seeds. {COORDINATE_REMEDY}"
            )
    observed_map = None
    if resolved.config.uses_network and outcome.maps:
        from lensloop.simulators.summaries.network_input import NOISY_INPUTS_KEY

        observed_map = outcome.maps[NOISY_INPUTS_KEY][0]
    resolved = dataclasses.replace(resolved, observed=outcome.summary[0], observed_map=observed_map)
    return resolved.with_dependencies(outcome.dependencies or {})


def _find_files(resolved: ResolvedConfig, key: str, runs_here: bool) -> tuple[SourceFileSet, SourceFileSet]:
    """Return the files that the table `key` needs to simulate, and those that it needs to summarise."""
    table, directory = resolved.config.simulators.get(key), Path(resolved.path).parent
    simulator_files = summary_files = SourceFileSet()
    if isinstance(table, RenderSettings) and resolved.config.summaries:
        for target in resolved.config.summaries.user_summaries:
            with prefix_errors("summaries.use"):
                summary_files |= find_function_files(target, directory, runs_here=True)
    if not isinstance(table, PythonSettings | CommandSettings):
        return simulator_files, summary_files
    parameters, is_command = resolved.config.space.ranges, isinstance(table, CommandSettings)
    has_checkpoint = bool(resolved.config.simulator and resolved.config.simulator.checkpoint)
    with prefix_errors(f"{key}.templates"):
        template_files = find_template_files(
            table.templates, directory, parameters, has_checkpoint=has_checkpoint, has_output=is_command
        )
    texts = [*getattr(table, "command", ()), *(read_template(directory / name) for name in table.templates)]
    for name in (*resolved.config.space.fast, *resolved.config.fast_derived):
        if any(f"{{{name}}}" in text.replace(f"{{{{{name}}}}}", "") for text in texts):
            raise InputError(f"{key}: the slow stage does not receive the fast {{{name}}}; apply it in {key}.summarise")
    # What an environment of the simulator's own holds is known only when it loads.
    is_installed_here = runs_here and not (table.setup or "PATH" in table.environment)
    if isinstance(table, PythonSettings) and table.interpreter and is_in_memory_target(table.python):
        raise InputError(f'{key}.interpreter cannot run a function object; give python = "FILE.py:FUNCTION"')
    if isinstance(table, PythonSettings) and not is_in_memory_target(table.python):
        with prefix_errors(f"{key}.python"):
            simulator_files = find_function_files(
                table.python, directory, runs_here=runs_here and not table.interpreter
            )
    if isinstance(table, CommandSettings):
        with prefix_errors(f"{key}.command"):
            require_output_field(texts)
            check_command(table.command, parameters, has_checkpoint=has_checkpoint)
            simulator_files = find_command_files(table.command, directory, runs_here=is_installed_here)
    simulator_files |= template_files | find_declared_files(directory, table.files)
    if table.summarise and not is_in_memory_target(table.summarise):
        with prefix_errors(f"{key}.summarise"):
            summary_files = find_function_files(table.summarise, directory, runs_here=runs_here)
    return simulator_files, summary_files


def _load_survey(resolved: ResolvedConfig, with_shear: bool) -> ResolvedConfig:
    from lensloop.simulators.observation.reader import read_observed_survey

    config, directory = resolved.config, Path(resolved.path).parent
    assert config.survey
    survey_data = read_observed_survey(config.survey, config.observation, directory, with_shear=with_shear)
    resolved = dataclasses.replace(
        resolved, survey=survey_data.survey.to_arrays(), facts=survey_data.metadata, shear=survey_data.shear
    )
    resolved.check_ranges(config.space.ranges)
    observed = None
    if config.summaries and config.summaries.user_summaries:
        # A subprocess imports the user's files as the workers will. This process may hold an older import.
        with open_simulator_process(resolved.simulator_spec, "summaries.use: your summary") as child:
            observed = None if survey_data.shear is None else child.call("observe", survey_data.shear)
    simulator = create_survey_simulator(resolved.simulator_spec)
    require_cnn_inputs_fit_memory(simulator, resolved.budget * (1 + config.cheap_ratio))
    sizes = [simulator.size]
    if isinstance(config.cheap_simulator, RenderSettings):
        with prefix_errors("cheap_simulator"):
            sizes.append(create_survey_simulator(resolved.simulator_spec.cheap_spec).size)
    if missing := survey_data.metadata.get("catalogue", {}).get("rows", {}).get("missing"):
        logger.warning("observation.catalogue: %s rows with missing values are left out", f"{missing:,}")
    if survey_data.shear is not None:
        observed = simulator.observe(survey_data.shear) if observed is None else observed
        if config.uses_network:
            resolved = dataclasses.replace(
                resolved, observed_map=simulator.summaries.make_network_input(survey_data.shear)
            )
    memory_gb = math.ceil(sum(size.memory_bytes for size in sizes if size) / 1e8) / 10 or None
    if isinstance(config.simulator, ExternalSettings):  # The user's own simulator needs an unknown amount.
        memory_gb = None
    return dataclasses.replace(resolved, observed=observed, feature_names=simulator.feature_names, memory_gb=memory_gb)


def _load_feature_names(resolved: ResolvedConfig, source: tuple[str, ...] | str) -> ResolvedConfig:
    with prefix_errors("observation.feature_names"):
        if isinstance(resolved.config.simulator, RenderSettings):
            raise InputError("[summaries] names its own features; remove this key")
        if isinstance(source, str):
            require_file(path := Path(resolved.path).parent / source)
            lines = map(str.strip, read_config_text(path).splitlines())
            source = tuple(line for line in lines if line and not line.startswith("#"))
        if not source or not all(name and name.isprintable() for name in source):
            raise InputError("a name is missing or has a control character; expected one printable name per feature")
    return dataclasses.replace(resolved, feature_names=source)


def _load_suite(resolved: ResolvedConfig, table: SuiteSettings, runs_here: bool) -> ResolvedConfig:
    """Return `resolved` with the points and paths of `table.suite`, and those points as its candidates."""
    config, path = resolved.config, Path(resolved.path).parent / table.suite
    with prefix_errors("simulator.suite"):
        suite = read_suite_table(path, config.space, has_shells=table.output == "shells", runs_here=runs_here)
        candidates = read_candidates(path, config.space, config.seed)
    if config.observation and config.observation.mock is not None:
        point = dict(config.space.fixed) | config.observation.mock
        if point.keys() >= set(suite["names"]):  # Otherwise `resolve_point` names what is missing.
            with prefix_errors("observation.mock"):
                candidates = remove_mock_row(candidates, config.space, suite, point)
    return dataclasses.replace(resolved, suite=suite, candidates=candidates)


def _load_learner_inputs(resolved: ResolvedConfig) -> ResolvedConfig:
    """Return `resolved` with its approximate covariance and its candidates, if the config names them."""
    config, directory = resolved.config, Path(resolved.path).parent
    covariance, candidates = None, resolved.candidates
    if config.learner.covariance is not None:
        with prefix_errors("learner.covariance"):
            covariance = read_covariance(directory / config.learner.covariance, resolved.feature_names)
        if config.uses_network:
            logger.warning('learner.covariance is not used with the summary "cnn", whose outputs it lacks')
    if config.acquisition.candidates is not None:
        with prefix_errors("acquisition.candidates"):
            candidates = read_candidates(directory / config.acquisition.candidates, config.space, config.seed)
    return dataclasses.replace(resolved, covariance=covariance, candidates=candidates)


def _load_vector(resolved: ResolvedConfig, path: Path) -> ResolvedConfig:
    with prefix_errors("observation.vector"):
        observed, names = read_two_point_vector(path) if is_two_point_location(path) else (read_vector(path), None)
        has_survey = isinstance(resolved.config.simulator, RenderSettings)
        if has_survey and resolved.feature_names and len(resolved.feature_names) != len(observed):
            raise InputError(f"{path} has {len(observed)} values, but the summaries have {len(resolved.feature_names)}")
    return dataclasses.replace(resolved, observed=observed, feature_names=resolved.feature_names or names)
