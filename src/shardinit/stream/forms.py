"""The ways in which a word becomes a value. A kernel sees these, never a distribution.

Every scalar is a float32 value. `reference.py` gives each form its meaning.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Words:
    """The word itself."""


@dataclass(frozen=True)
class Linear:
    """Uniform from `a` to `b`."""

    a: float
    b: float
    width: float


@dataclass(frozen=True)
class Gaussian:
    """The whole normal distribution."""

    mean: float
    std: float


@dataclass(frozen=True)
class Slice:
    """A large part of a normal: the probabilities from `below` to `1 - above`."""

    mean: float
    std: float
    below: float
    above: float
    mass: float
    centre: float


@dataclass(frozen=True)
class Narrow:
    """A small, nearly flat part of a normal, as a polynomial offset from one bound.

    A negative `span` measures from the upper bound.
    """

    bound: float
    span: float
    curve: tuple[float, ...]


@dataclass(frozen=True)
class Tail:
    """A small, steep part of a normal: as `Narrow`, but in the log of the mass beyond."""

    bound: float
    span: float
    mass: float
    beyond: float
    gain: float
    bias: float
    curve: tuple[float, ...]


Form = Words | Linear | Gaussian | Slice | Narrow | Tail

FORMS: tuple[type[Form], ...] = (Words, Linear, Gaussian, Slice, Narrow, Tail)
DTYPES = ("int32", "float32", "bfloat16", "float16", "float64")

CURVE_DEGREE = 12
_MOST_SCALARS = 6 + CURVE_DEGREE + 1


@dataclass(frozen=True)
class Formula:
    """All that a kernel needs to turn words into elements of one dtype."""

    form: Form
    dtype: str
    low: float
    high: float
    """Values are clamped to these two, which the dtype holds exactly."""

    @property
    def codes(self) -> tuple[int, int]:
        """The kernels know the form and the dtype by their places in `FORMS` and `DTYPES`."""
        return FORMS.index(type(self.form)), DTYPES.index(self.dtype)


def scalars_of(form: Form) -> tuple[float, ...]:
    """The form's fields in order, with the curve's coefficients spread out, padded with zeros."""
    fields = [getattr(form, name) for name in form.__match_args__]
    scalars = [x for field in fields for x in (field if isinstance(field, tuple) else (field,))]
    return (*scalars, *[0.0] * (_MOST_SCALARS - len(scalars)))
