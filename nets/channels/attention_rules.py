"""This module has the rules for the operations that opened attention is made of."""

import numpy as np

from kerf.nets.channels.trace import Channels, Rule, Site, UnsupportedError


def einsum(site: Site) -> Channels | None:
    """Follow an axis that the product keeps, as it keeps the heads."""
    given, arrow, result = site.op.subscripts.replace(" ", "").partition("->")
    operands = given.split(",")
    if not arrow or "." in given or len(operands) != len(site.tensors):
        raise UnsupportedError("Kerf doesn't know this form of it")
    tracked = (each[found.axis] for i, each in enumerate(operands) if (found := site.peek(i)))
    if (letter := next((each for each in tracked if each in result), None)) is None:
        return None
    places = [(i, each.index(letter)) for i, each in enumerate(operands) if letter in each]
    return _heads(site, places, result.index(letter))


def dot_product_attention(site: Site) -> Channels:
    if any(shape[1] != 1 for shape in map(site.shape, range(3, len(site.tensors)))):
        raise UnsupportedError("it has a mask for each head")
    return _heads(site, [(0, 2), (1, 2), (2, 2)], 2)


def causal_attention(site: Site) -> Channels:
    """A key head goes with its values, and with the query heads that share it."""
    query, key, value = (site.along(2, index) for index in range(3))
    site.trace.tie(key, np.stack([value, *query.reshape(len(key), -1).T]))
    site.trace.heads[site.step.path] = query
    return site.output(2, query)


def _heads(site: Site, places: list[tuple[int, int]], axis: int) -> Channels:
    """Tie the heads that meet at these axes of these inputs."""
    if len({site.shape(index)[own] for index, own in places}) > 1:
        raise UnsupportedError("its inputs have different numbers of heads")
    numbers = [site.along(own, index) for index, own in places]
    site.trace.tie(numbers[0], np.stack(numbers))
    site.trace.heads[site.step.path] = numbers[0]
    return site.output(axis, numbers[0])


def repeat(site: Site) -> Channels | None:
    """Grouped-query attention repeats each key head for the query heads that share it."""
    found, axis = site.take(), site.op.axis
    if axis is None or not isinstance(site.op.repeats, int):
        raise UnsupportedError("Kerf doesn't know this form of it")
    if found is None or found.axis != axis % len(site.shape()):
        return found
    return Channels(found.axis, np.repeat(found.numbers, site.op.repeats))


def stack(site: Site) -> Channels | None:
    """A rotary embedding stacks the two halves of each head."""
    found = next(filter(None, map(site.peek, range(len(site.tensors)))), None)
    if found is None:
        return None
    numbers = [site.along(found.axis, index) for index in range(len(site.tensors))]
    site.trace.tie(numbers[0], np.stack(numbers))
    return Channels(found.axis + (site.op.axis % len(site.output_shape) <= found.axis), numbers[0])


RULES: dict[str, Rule] = {
    "Einsum": einsum,
    "DotProductAttention": dot_product_attention,
    "Repeat": repeat,
    "Stack": stack,
}
