"""`$(( ))`, for the sums and products that scripts make of their sizes."""

import ast
import operator
from collections.abc import Callable

_LONGEST = 200
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


def calculate(expression: str, value_of: Callable[[str], str]) -> int | None:
    """None for whatever bash and Python might not agree on, such as a negative number or a leading zero."""
    if len(expression) > _LONGEST:
        return None
    try:
        return _number(ast.parse(expression.strip(), mode="eval").body, value_of)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None


def _number(node: ast.expr, value_of: Callable[[str], str]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            pass
        case ast.Name(id=name):
            number = int(text := value_of(name))
            if str(number) != text:
                raise ValueError(text)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            number = _OPERATORS[type(sign)](_number(left, value_of), _number(right, value_of))
        case _:
            raise ValueError(node)
    if not 0 <= number < 2**63:
        raise ValueError(number)
    return number
