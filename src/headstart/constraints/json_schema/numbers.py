"""Works out which numbers satisfy some bounds, multipleOf and enum, and writes them as regexes.

llguidance has ranges of its own, but they admit some excluded bounds and forbid some valid numbers.
"""

import math
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from headstart.constraints.json_schema import number_patterns as regexes
from headstart.constraints.json_schema.number_patterns import either

Number = int | float | Decimal

UNSATISFIABLE = "Unsatisfiable"  # llguidance's word too, for keywords that leave no value

_MAX_LISTED = 1000  # multiples that are written out one by one
_EXACT = Context(prec=2000)  # more digits than the product of two doubles has
_MIN_POSITIVE = Decimal(repr(math.ulp(0)))
_ZERO = Decimal(0)


class Numbers(NamedTuple):
    """The multiples of `step` from `low` to `high`, both included. None sets no limit."""

    low: Decimal | None
    high: Decimal | None
    step: Decimal | None
    is_integer: bool  # and so is written without a point

    @classmethod
    def satisfying(cls, keywords: Iterable[tuple[str, Number]], *, is_integer: bool) -> "Numbers":
        """Raises ValueError if there is none."""
        lows, highs, steps = [], [], [Decimal(1)] if is_integer else []
        for name, value in keywords:
            if name == "multipleOf":
                steps.append(_as_written(value))
            elif name in ("minimum", "exclusiveMinimum"):
                lows.append(_included(value, 1, is_exclusive=name != "minimum"))
            else:
                highs.append(_included(value, -1, is_exclusive=name != "maximum"))
        low, high = max(lows, default=None), min(highs, default=None)
        if step := _common_multiple(steps):
            low = low and _EXACT.multiply(math.ceil(Fraction(low) / Fraction(step)), step)
            high = high and _EXACT.multiply(math.floor(Fraction(high) / Fraction(step)), step)
        if low is not None and high is not None and low > high:
            raise ValueError(UNSATISFIABLE)
        return cls(low, high, step, is_integer)

    def among(self, values: Sequence[Number]) -> str:
        """The regex for those of the values that it holds. Raises ValueError if there is none."""
        if not (kept := [value for value in values if self._holds(_as_written(value))]):
            raise ValueError(UNSATISFIABLE)
        return either(map(self._spellings, kept))

    def patterns(self) -> list[str] | None:
        """Regexes that a number must all match. None if no short one can check `step`."""
        if self.step is None:
            return self._within_bounds(exponents=True)
        if multiples := _multiples(self.step):
            form = regexes.WHOLE if self.is_integer else regexes.PLAIN
            return [f"-?{form}", f"-?{multiples}", *self._within_bounds(exponents=False)]
        if self.low is None or self.high is None:
            return None
        count = int(_EXACT.divide(_EXACT.subtract(self.high, self.low), self.step)) + 1
        if count > _MAX_LISTED:
            return None
        return [self.among([_EXACT.fma(index, self.step, self.low) for index in range(count)])]

    def as_schema(self) -> dict[str, Any]:
        """For llguidance, which can check any whole step. Raises ValueError for a fraction."""
        if self.step and self.step != int(self.step):
            raise ValueError(
                f"the multiples of {self.step} need bounds that leave at most {_MAX_LISTED} of them"
            )
        keywords = {"minimum": self.low, "maximum": self.high, "multipleOf": self.step}
        given = {name: int(value) for name, value in keywords.items() if value is not None}
        return {"type": "integer", **given}

    def _holds(self, value: Decimal) -> bool:
        return (
            (self.low is None or value >= self.low)
            and (self.high is None or value <= self.high)
            and (self.step is None or Fraction(value) % Fraction(self.step) == 0)
        )

    def _spellings(self, value: Number) -> str:
        if self.is_integer:
            return str(int(value))
        written = _as_written(value)
        # Digits without a point are read exactly, so they must be the double's own.
        plain = regexes.plain(Decimal(int(value)) if value == int(value) else written)
        unsigned = either([plain, regexes.scientific(written) if value else ""])
        return f"-{unsigned}" if value < 0 else unsigned

    def _within_bounds(self, *, exponents: bool) -> list[str]:
        def at_least(bound: Decimal) -> str:
            forms = [regexes.plain_at_least(bound)]
            if exponents:
                forms.append(regexes.scientific_at_least(bound))
                forms.append(regexes.NONZERO_WITH_EXPONENT if bound <= _MIN_POSITIVE else "")
            return either(forms)

        def at_most(bound: Decimal) -> str:
            forms = (
                regexes.plain_at_most(bound),
                regexes.scientific_at_most(bound) if exponents else "",
            )
            return either(forms)

        low, high, patterns = self.low, self.high, []
        if low is not None:
            patterns.append(either([at_least(max(low, _ZERO)), f"-{at_most(low)}" * (low < 0)]))
        if high is not None:
            negative = f"-{at_least(max(high.copy_negate(), _ZERO))}"
            patterns.append(either([negative, at_most(high) * (high >= 0)]))
        return patterns or [f"-?{at_least(_ZERO)}"]


def _as_written(value: Number) -> Decimal:
    if not (written := Decimal(str(value))).is_finite():
        raise ValueError(f"{value} is not a number that JSON can hold")
    return written


def _included(bound: Number, inward: int, *, is_exclusive: bool) -> Decimal:
    """The last number inside a bound. `inward` is 1 for a lower bound and -1 for an upper one.

    Most readers round a number to a double, so 0.99999999999999999 does not count as below 1.
    """
    if is_exclusive:
        bound = math.nextafter(bound, inward * math.inf)
    written = _as_written(bound)
    # A large double differs from its shortest spelling, and an integer may be compared with either.
    exact = Decimal(int(bound)) if bound == int(bound) else written
    return max(written, exact) if inward > 0 else min(written, exact)


def _common_multiple(steps: list[Decimal]) -> Decimal | None:
    if not steps:
        return None
    if min(steps) <= 0:
        raise ValueError("it must be above 0")
    numerators, denominators = zip(*(step.as_integer_ratio() for step in steps), strict=True)
    return _EXACT.divide(math.lcm(*numerators), math.gcd(*denominators))


def _multiples(step: Decimal) -> str | None:
    """If the step divides a power of ten, a number's last digits tell whether it is a multiple."""
    for power in range(step.adjusted(), step.adjusted() + len(str(_MAX_LISTED))):
        count = Fraction(10) ** power / Fraction(step)
        if count.denominator == 1:
            remainders = (_EXACT.multiply(index, step) for index in range(int(count)))
            return either(regexes.plain_with_remainder(each, power) for each in remainders)
    return None
