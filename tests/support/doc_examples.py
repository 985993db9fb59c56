"""Extract the examples from docs/."""

import re
import shlex

from tests.support.cases import ROOT


def read_code_blocks(page, language):
    """Return the content of each fenced block in `language` of the file `page` in docs/."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def parse_commands(block):
    """Return the arguments of each `lensloop` command in the shell `block`."""
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    return [[word for word in line[1:] if word != "&"] for line in lines if line[:1] == ["lensloop"]]
