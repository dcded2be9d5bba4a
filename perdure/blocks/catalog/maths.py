"""Arithmetic on numbers as they are written: 0.1 + 0.2 is 0.3, as it must be for money."""

import math
import operator
from fractions import Fraction
from typing import Literal

from perdure.blocks.block import Block, BlockInput, BlockOutput, Outputs
from perdure.blocks.context import Context
from perdure.blocks.failures import BlockError
from perdure.graph.values import MAX_INTEGER_BITS

_EXACT = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "modulo": operator.mod,
}


class Calculate(Block, id="math.calculate", effect="pure"):
    """Combine two numbers. Decimals are exact until the result is rounded, once, to a 64-bit float."""

    class Input(BlockInput):
        op: Literal["add", "subtract", "multiply", "divide", "power", "modulo"]
        a: int | float
        b: int | float

    class Output(BlockOutput):
        result: int | float

    async def run(self, args: Input, ctx: Context) -> Outputs:
        a, b = Fraction(str(args.a)), Fraction(str(args.b))
        try:
            exact = _power(a, b) if args.op == "power" else _EXACT[args.op](a, b)
            if exact.denominator == 1 and exact.numerator.bit_length() <= MAX_INTEGER_BITS:
                result: float = exact.numerator
            else:
                rounded = float(exact)
                result = int(rounded) if rounded.is_integer() else rounded
        except ZeroDivisionError:
            raise BlockError(f"{args.op} by zero has no result.".capitalize(), code="division-by-zero") from None
        except OverflowError:
            raise BlockError("The result is too large to hold.", code="too-large") from None
        except ValueError:
            raise BlockError(f"{args.a} to the power {args.b} is not a real number.", code="invalid-input") from None
        yield "result", result


def _power(a: Fraction, b: Fraction) -> Fraction:
    bits = max(a.numerator.bit_length(), a.denominator.bit_length())
    if b.denominator == 1 and abs(b) * bits <= 2 * MAX_INTEGER_BITS:
        return a**b.numerator
    return Fraction(str(math.pow(a, b)))
