"""Arithmetic expressions for derived parameters. `simpleeval` interprets them, since a store is untrusted input."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
from simpleeval import SimpleEval

MAX_EXPRESSION_LENGTH = 2000
MAX_DEPTH = 100
CONSTANTS = {"pi": np.float64(np.pi)}
_UNARY_FUNCTIONS = "sqrt exp log log10 abs sin cos tan arcsin arccos arctan sinh cosh tanh"
ARGUMENT_COUNTS = dict.fromkeys(_UNARY_FUNCTIONS.split(), 1) | {"minimum": 2, "maximum": 2, "arctan2": 2}
"""The allowed functions, which NumPy and `jax.numpy` both have."""
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


@dataclass(frozen=True)
class Expression:
    """A validated expression of numbers, names, arithmetic operators and the functions of `ARGUMENT_COUNTS`."""

    text: str
    tree: ast.expr
    names: frozenset[str]
    """The variables and constants that it reads."""

    def evaluate(self, values: Mapping[str, Any], xp: ModuleType = np) -> Any:
        """Return its value, which is NaN or infinite where it is undefined.

        Args:
            values: NumPy numbers or arrays that broadcast, by name.
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        functions = {name: getattr(xp, name) for name in ARGUMENT_COUNTS}
        with np.errstate(all="ignore"):
            return SimpleEval(_OPERATORS, functions, {**CONSTANTS, **values}).eval(self.text, self.tree)


@lru_cache(256)
def parse_expression(text: str) -> Expression:
    """Parse `text`, or raise `ValueError` with the part that is not allowed."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"derived has {len(text)} characters, and the limit is {MAX_EXPRESSION_LENGTH}; split it")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
        return Expression(text, tree, frozenset(_validate_node(tree, 0)))
    except SyntaxError, RecursionError, OverflowError:
        raise ValueError(f'derived = {text!r} is not an expression; expected one such as "omch2 / h**2"') from None


def _validate_node(node: ast.expr, depth: int) -> set[str]:
    """Return the names below `node`. Numbers become floats, so that no power can build a huge integer."""
    if depth > MAX_DEPTH:
        raise ValueError(f"derived has more than {MAX_DEPTH} nested operations; split it into several parameters")
    match node:
        case ast.Name(id=name):
            return {name}
        case ast.Constant(value=int() | float() as value):
            node.value = np.float64(value)
            return set()
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            children = [node.operand]
        case ast.BinOp() if type(node.op) in _OPERATORS:
            children = [node.left, node.right]
        case ast.BinOp(op=ast.BitXor()):
            raise ValueError("derived contains ^; write a power as **")
        case ast.Call(func=ast.Name(id=name), keywords=[]) if ARGUMENT_COUNTS.get(name) == len(node.args):
            children = node.args
        case _:
            raise ValueError(
                f"derived contains {ast.unparse(node)!r:.80}; expected numbers, parameters, + - * / **, pi, and the "
                f"functions {', '.join(ARGUMENT_COUNTS)}"
            )
    return set().union(*(_validate_node(child, depth + 1) for child in children))
