"""Activation functions on vectors, as polynomials that are as exact as float32."""

from typing import Any

from lhotse_ext.models.cpu.compiling import inline
from lhotse_ext.models.cpu.vectors import at_least, low_bits_as_exponent, magnitude, multiply_add, nearest_integer

# Minimax fits, highest power first.
# sin(pi r) / r in r^2, for |r| <= 0.5: relative error 6e-9.
_SINE = (0.077560498, -0.598242191, 2.550069739, -5.167709686, 3.141592637)
# 2^r for |r| <= 0.5: relative error 9e-8.
_POWER = (0.001326473689, 0.00967151657, 0.05550733756, 0.2402224203, 0.6931469776, 1.0)
# log2 of the normal distribution's tail beyond a. Fitted up to 6, it goes on falling. GELU's error is 2e-8.
_TAIL = (
    *(-2.33494597e-06, 3.373777892e-05, -0.0001612936528, -0.000191703993, 0.007126865742),
    *(-0.05253361355, -0.4591982814, -1.151106042, -1.0),
)

_LEAST_EXPONENT = -60.0  # Far below float32's precision, and far above the subnormal numbers, which are slow.
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves a number's nearest integer, as a biased exponent, in the low bits.


@inline
def _polynomial(x: Any, coefficients: Any) -> Any:
    total = multiply_add(x, coefficients[0], coefficients[1])
    for i in range(2, len(coefficients)):
        total = multiply_add(total, x, coefficients[i])
    return total


@inline
def snake(x: Any, frequency: Any, gain: Any) -> Any:
    """``x + gain * sin(pi * frequency * x)^2``. The square has period pi, so the sine's sign does not matter."""
    turns = x * frequency
    r = turns - nearest_integer(turns)
    sine = r * _polynomial(r * r, _SINE)
    return multiply_add(sine * gain, sine, x)


@inline
def power_of_two(x: Any) -> Any:
    """``2^x`` for ``x < 127``, but at least ``2^-60``."""
    x = at_least(x, _LEAST_EXPONENT)
    rounded = x + _ROUNDER
    return _polynomial(x - (rounded - _ROUNDER), _POWER) * low_bits_as_exponent(rounded)


@inline
def gelu(x: Any) -> Any:
    """``x`` times the normal distribution function of ``x``: the exact GELU, not the one with tanh."""
    size = magnitude(x)
    return at_least(x, 0.0) - size * power_of_two(_polynomial(size, _TAIL))
