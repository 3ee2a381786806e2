"""The floating-point formats of a draw, and exact rounding of scalars to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    digits: int
    """Bits of the significand, with the hidden one."""
    least_exponent: int
    """The smallest positive value is 2 to this power."""
    largest: float

    def nearest(self, value: float) -> float:
        """Round to nearest, ties to even. Narrow formats go through float32, as torch's do."""
        if self.digits < FLOAT32.digits:
            value = FLOAT32.nearest(value)
        return self._round(value, round)

    def above(self, value: float) -> float:
        """The least value of the format that is greater than `value`."""
        if value == 0:  # the next double is subnormal, which torch.set_flush_denormal makes 0
            return math.ldexp(1, self.least_exponent)
        return self._round(math.nextafter(value, math.inf), math.ceil)

    def below(self, value: float) -> float:
        """The greatest value of the format that is less than `value`."""
        return 0.0 - self.above(-value)  # negating would give -0.0

    def _round(self, value: float, to_integer: Callable[[float], int]) -> float:
        if math.isinf(value):
            return value
        spacing = math.ldexp(1, max(math.frexp(value)[1] - self.digits, self.least_exponent))
        rounded = to_integer(value / spacing) * spacing if spacing else value
        return rounded if abs(rounded) <= self.largest else math.copysign(math.inf, value)


FLOAT64 = Format(53, -1074, float.fromhex("0x1.fffffffffffffp1023"))
FLOAT32 = Format(24, -149, float.fromhex("0x1.fffffep127"))
BFLOAT16 = Format(8, -133, float.fromhex("0x1.fep127"))
FLOAT16 = Format(11, -24, 65504.0)

FORMATS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float64": FLOAT64}
