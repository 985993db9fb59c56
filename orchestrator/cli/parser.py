"""The argument parser, with which each command registers itself."""

from typing import Annotated

from cyclopts import App, Parameter

import lensloop

StringList = Annotated[list[str] | None, Parameter(consume_multiple=True)]
"""An option that takes several values, as in `--params a b`."""

app = App(
    name="lensloop",
    help="Infer cosmological parameters from as few simulations as possible.",
    version=lensloop.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
)
