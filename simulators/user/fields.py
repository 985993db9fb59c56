"""The `{NAME}` fields of a command's arguments and of templates."""

import difflib
import re
from collections.abc import Collection, Mapping

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user.checkpoints import get_checkpoint_directory

RESERVED_FIELDS = ("seed", "output", "folder", "checkpoint")
# Any other brace, as in ${HOME} or a JSON object, is passed on unchanged.
_FIELD_PATTERN = re.compile(r"(?<![${])\{([A-Za-z_]\w*)(:[^{}]*)?\}(?!\})")


def check_fields(text: str, parameters: Collection[str], *, has_checkpoint: bool, has_output: bool = True) -> None:
    """Raise `SimulatorError` if a text has a field that would get no value.

    Args:
        text: An argument, or a template's content.
        parameters: The names of the parameters that the simulator receives.
        has_checkpoint: The value of `simulator.checkpoint`.
        has_output: Whether the simulator is a command, which writes `{output}`.
    """
    if reserved := set(RESERVED_FIELDS) & set(parameters):
        raise SimulatorError(f"{{{reserved.pop()}}} is a reserved field; rename that parameter")
    field_names = [*parameters, *RESERVED_FIELDS]
    for match in _FIELD_PATTERN.finditer(text):
        if match[1] in field_names and match[2]:
            raise SimulatorError(f"{match[0]} has a format, but values keep their full precision; write {{{match[1]}}}")
        if match[1] not in field_names and not match[2]:
            nearest = difflib.get_close_matches(match[1], field_names, n=1, cutoff=0)[0]
            raise SimulatorError(
                f"{match[0]} is no parameter; did you mean {{{nearest}}}? Write {{{match[0]}}} for braces"
            )
        if match[1] == "checkpoint" and not has_checkpoint:
            raise SimulatorError("{checkpoint} needs a checkpoint directory; set simulator.checkpoint = true")
        if match[1] == "output" and not has_output:
            raise SimulatorError("{output} is for commands, and a Python function returns its result; remove it")


def build_fields(params: Mapping[str, float], seed: int) -> dict[str, str]:
    """Return the text of each parameter in `params`, of `seed`, and of the current checkpoint directory."""
    # repr gives the shortest text that reads back as the same float.
    fields = {name: repr(value) for name, value in params.items()} | {"seed": str(seed)}
    return fields | ({"checkpoint": directory} if (directory := get_checkpoint_directory()) else {})


def substitute_fields(text: str, fields: Mapping[str, str]) -> str:
    """Replace each `{NAME}` in `text` by its value in `fields`, and each `{{NAME}}` by `{NAME}`. `${NAME}` stays."""
    pattern = r"\{(\{\w+\})\}|(?<!\$)\{(" + "|".join(map(re.escape, fields)) + r")\}"
    return re.sub(pattern, lambda match: match[1] or fields[match[2]], text)
