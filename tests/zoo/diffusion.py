"""A small model of each diffusers class, from the defaults of its constructor.

Nothing is run through them, so their sizes need not fit each other.
Each line of `diffusers_left_out.txt` has a class that is not compared, and why.
"""

import inspect
import re

import diffusers

from tests.zoo.models import table

LEFT_OUT = table("diffusers_left_out.txt")
_LIMITS = {
    r"(layers|depth|blocks|layers_per_block|n_layer)s?$": 1,
    r"heads?$": 2,
    r"experts$": 4,
    r"head_(dim|size|channels)$|d_kv": 32,
    r"dim|size|channels|width|embed|features|d_model|d_ff|rank|len": 64,
}


def classes():
    found = {name: getattr(diffusers.models, name) for name in dir(diffusers.models)}
    return {
        name: each
        for name, each in sorted(found.items())
        if inspect.isclass(each) and diffusers.ModelMixin in each.__mro__[1:]
    }


def constructor(model_class):
    parameters = inspect.signature(model_class.__init__).parameters.values()
    options = {each.name: _limited(each.name, each.default) for each in parameters}
    options = {name: value for name, value in options.items() if value is not None}
    return lambda: model_class(**options)


def _limited(name, value):
    """A smaller value than the default, or None."""
    limit = next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, name)), None)
    if limit and type(value) is int:
        return min(value, limit)
    if limit and isinstance(value, list | tuple) and all(type(each) is int for each in value):
        return type(value)(min(each, limit) for each in value)
    return None
