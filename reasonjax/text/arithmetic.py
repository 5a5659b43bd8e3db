"""Exact arithmetic on text. Python's parser reads it, and nothing is ever run."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

LONGEST = 400  # characters, which bounds the nesting and the number of operations
_MOST_BITS = 4096  # of any value on the way


def value(expression: str) -> Fraction:
    """Of numbers, brackets and + - * / // % **. Anything else raises ValueError."""
    source = re.sub(r"(?<![\d.])0+(?=\d)", "", expression.strip())
    if len(source) > LONGEST or not re.fullmatch(r"[\d\s.()+\-*/%]+", source, re.ASCII):
        raise ValueError(f"use up to {LONGEST} characters: numbers, brackets and + - * / % ^")
    source = " ".join(source.split())

    def of(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int() | float()):
                return Fraction(source[node.col_offset : node.end_col_offset])
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return -of(operand) if isinstance(sign, ast.USub) else of(operand)
            case ast.BinOp(left, operation, right):
                return _bounded(Fraction(_OPERATORS[type(operation)](of(left), of(right))))
        raise ValueError("that is not an arithmetic expression")

    try:
        return of(ast.parse(source, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("that is not an arithmetic expression") from None
    except OverflowError:
        raise ValueError("a number is too large") from None


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _bounded(number: Fraction) -> Fraction:
    if _bits(number) > _MOST_BITS:
        raise OverflowError
    return number


def _power(base: Fraction, exponent: Fraction) -> Fraction | float:
    if abs(exponent) * max(_bits(base) - 1, 1) > _MOST_BITS:  # before the time is spent
        raise OverflowError
    if base < 0 and exponent.denominator > 1:
        raise ValueError("a negative number has no real root")
    return base**exponent


_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction | float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
