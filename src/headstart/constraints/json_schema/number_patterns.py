"""Regexes for the spellings of a number, and for the numbers on one side of a bound.

None of them has a sign. `plain` is as in 120.5, and `scientific` as in 1.205e2, with one digit
from 1 to 9 before the point.
"""

from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

_FRACTION, _ZEROS = r"(?:\.[0-9]+)?", r"(?:\.0+)?"
_MANTISSA = f"[1-9]{_FRACTION}"
# Within these, a double is neither zero nor infinite.
_MIN_EXPONENT, _MAX_EXPONENT = -323, 307

WHOLE = "(?:0|[1-9][0-9]*)"
PLAIN = WHOLE + _FRACTION
# With any digits before the exponent, as in 25e-3 and 0.5e3.
NONZERO_WITH_EXPONENT = (
    rf"(?:[1-9][0-9]{{0,7}}{_FRACTION}|0\.0{{0,7}}[1-9][0-9]*)[eE][+-]?[0-2]?[0-9]{{1,2}}"
)


def either(patterns: Iterable[str]) -> str:
    """Leaves out the empty ones, which stand for no number."""
    kept = list(filter(None, patterns))
    return f"(?:{'|'.join(kept)})" if len(kept) > 1 else "".join(kept)


def plain(value: Decimal) -> str:
    whole, fraction = _digits(value)
    return whole + _exact_fraction(fraction)


def scientific(value: Decimal) -> str:
    exponent = value.adjusted()
    return f"{plain(_mantissa(value))}[eE]{_exponents(exponent, exponent)}"


def plain_at_least(bound: Decimal) -> str:
    whole, fraction = _digits(bound)
    return either([_whole_above(whole) + _FRACTION, whole + _fraction_at_least(fraction)])


def plain_at_most(bound: Decimal) -> str:
    whole, fraction = _digits(bound)
    below = _whole_below(whole)
    return either([below and below + _FRACTION, whole + _fraction_at_most(fraction)])


def scientific_at_least(bound: Decimal) -> str:
    if not bound or (exponent := bound.adjusted()) < _MIN_EXPONENT:
        return _with_exponents(_MANTISSA, _MIN_EXPONENT, _MAX_EXPONENT)
    whole, fraction = _digits(_mantissa(bound))
    above = _digit(int(whole) + 1, 9)
    mantissa = either([above and above + _FRACTION, whole + _fraction_at_least(fraction)])
    larger = _with_exponents(_MANTISSA, exponent + 1, _MAX_EXPONENT)
    return either([larger, _with_exponents(mantissa, exponent, exponent)])


def scientific_at_most(bound: Decimal) -> str:
    if not bound:
        return ""
    exponent, (whole, fraction) = bound.adjusted(), _digits(_mantissa(bound))
    below = _digit(1, int(whole) - 1)
    mantissa = either([below and below + _FRACTION, whole + _fraction_at_most(fraction)])
    smaller = _with_exponents(_MANTISSA, _MIN_EXPONENT, exponent - 1)
    return either([smaller, _with_exponents(mantissa, exponent, exponent)])


def plain_with_remainder(remainder: Decimal, power: int) -> str:
    """The numbers that leave this remainder when divided by 10**power. Allows leading zeros."""
    whole, fraction = _digits(remainder)
    if power > 0:
        return f"(?:[0-9]*{whole.zfill(power)}|{whole}){_exact_fraction(fraction)}"
    if fraction:
        return rf"[0-9]+\.[0-9]{{{-power}}}{fraction[-power:]}0*"
    return rf"[0-9]+(?:\.[0-9]{{1,{-power}}}0*)?" if power else f"[0-9]+{_ZEROS}"


def _digits(value: Decimal) -> tuple[str, str]:
    """Those before the point, and those after it without trailing zeros."""
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _mantissa(value: Decimal) -> Decimal:
    digits = value.as_tuple().digits
    return Decimal((0, digits, 1 - len(digits)))


def _digit(low: int, high: int) -> str:
    return f"[{low}-{high}]" if low <= high else ""


def _exact_fraction(fraction: str) -> str:
    return rf"\.{fraction}0*" if fraction else _ZEROS


def _whole_above(whole: str) -> str:
    same_length = (
        f"{whole[:at]}{_digit(int(digit) + 1, 9)}[0-9]{{{len(whole) - at - 1}}}"
        for at, digit in enumerate(whole)
        if digit != "9"
    )
    return either([f"[1-9][0-9]{{{len(whole)},}}", *same_length])


def _whole_below(whole: str) -> str:
    if len(whole) == 1:
        return _digit(0, int(whole) - 1)
    same_length = (
        f"{whole[:at]}{lower}[0-9]{{{len(whole) - at - 1}}}"
        for at, digit in enumerate(whole)
        if (lower := _digit(0 if at else 1, int(digit) - 1))
    )
    return either(["0", f"[1-9][0-9]{{0,{len(whole) - 2}}}", *same_length])


def _fraction_at_least(fraction: str) -> str:
    if not fraction:
        return _FRACTION
    digits = fraction.lstrip("0")
    zeros = len(fraction) - len(digits)  # counted, since a double can have over 300
    higher = (
        digits[:at] + _digit(int(digit) + 1, 9) for at, digit in enumerate(digits) if digit != "9"
    )
    sooner = f"0{{0,{zeros - 1}}}[1-9]" if zeros else ""
    return rf"\.{either([sooner, f'0{{{zeros}}}' + either([digits, *higher])])}[0-9]*"


def _fraction_at_most(fraction: str) -> str:
    digits = fraction.lstrip("0")
    lower = (
        f"{digits[:at]}(?:{_digit(0, int(digit) - 1)}[0-9]*)" + ("?" if at else "")
        for at, digit in enumerate(digits)
        if digit != "0"
    )
    shorter = (f"{digits[:at]}" for at, digit in enumerate(digits) if digit == "0")
    rest = either([f"{digits}0*", *lower, *shorter])
    return rf"(?:\.(?:0+|0{{{len(fraction) - len(digits)}}}{rest}))?" if digits else _ZEROS


def _with_exponents(mantissa: str, low: int, high: int) -> str:
    return f"{mantissa}[eE]{_exponents(low, high)}" if low <= high else ""


@lru_cache(maxsize=1024)
def _exponents(low: int, high: int) -> str:
    negative, positive = _integers(max(-high, 0), -low), _integers(max(low, 0), high)
    return either([negative and f"-0{{0,2}}{negative}", positive and rf"\+?0{{0,2}}{positive}"])


def _integers(low: int, high: int) -> str:
    """Takes ten or a hundred at once where it can."""
    patterns = []
    while low <= high:
        free = max(n for n in range(len(str(low))) if low % 10**n == 0 and low + 10**n - 1 <= high)
        patterns.append(f"{low // 10**free}{'[0-9]' * free}")
        low += 10**free
    return either(patterns)
