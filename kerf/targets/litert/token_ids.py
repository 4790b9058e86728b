"""LiteRT can't split or hash text, so its file takes the ids that such layers would make."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import tensorflow as tf
from keras import layers

from kerf.core.data import Port
from kerf.evaluation.task import Predict
from kerf.nets.kernels import is_stock
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.nets.vocabularies import LOOKUPS, lookups
from kerf.targets.litert.lookups import ABSENT, encoded_by, ids_of

_KINDS = (layers.TextVectorization, layers.Hashing, layers.HashedCrossing)


class TextCall(NamedTuple):
    """This is one call of a layer that LiteRT has no ops for."""

    path: str
    call: int


def text_layers(net: Net) -> dict[str, Any]:
    """Return, by path, the layers that split text or that hash."""
    return {path: x for path, x in net.layers.items() if is_stock(x, *_KINDS) or _hashes_unknown(x)}


def _hashes_unknown(layer: Any) -> bool:
    if not is_stock(layer, *LOOKUPS) or layer.invert or layer.num_oov_indices < 2:
        return False
    return (
        isinstance(layer, layers.StringLookup) or layer.get_config().get("oov_method") == "farmhash"
    )


def encoder_of(layer: Any) -> Any:
    """Return the layer that encodes the ids, which for a TextVectorization is its lookup."""
    return next(iter(lookups(layer).values()), layer)


@dataclass(frozen=True, eq=False, kw_only=True)
class IdNet(Net):
    """This is the same model, entered behind the layers that LiteRT has no ops for."""

    raw_inputs: tuple[Port, ...]
    feeds: tuple[int | TextCall, ...]
    """Each input is the raw input at this place, or the ids of this site."""
    sources: Mapping[TextCall, Sequence[int]]
    """For each site, these are the places of the raw inputs that its ids are made from."""
    from_raw: Predict
    """It turns a batch of the raw inputs into a batch of this net's."""

    def __call__(self, inputs: Sequence[Any], training: bool = False) -> list[Any]:
        given = dict(zip(self.feeds, inputs, strict=True))

        def entered(site: TextCall, layer: Any, call: Callable[..., Any], x: Any) -> Any:
            if site not in given:  # Only another site reads it.
                return call(x)
            return encoded_by(encoder_of(layer), tf.convert_to_tensor(given[site]))

        # What is made from these zeros ends at the sites, so a traced graph drops it.
        raw = [given.get(place, port.zeros()) for place, port in enumerate(self.raw_inputs)]
        with _at_sites(self, entered):
            return super().__call__(raw, training)


def taking_ids(net: Net) -> IdNet | None:
    """Return the net behind its layers for text, or None if it has none."""
    if not text_layers(net):
        return None
    recorded = tf.function(partial(_ids, net), autograph=False).get_concrete_function(*net.specs)
    places = range(len(net.inputs))
    made = tf.nest.pack_sequence_as(recorded.structured_outputs, recorded.outputs)
    sources = {site: _read_by([ids], recorded, len(places)) for site, ids in made.items()}

    def fed_by(feeds: Sequence[int | TextCall]) -> IdNet:
        def from_raw(raw: Sequence[Any]) -> list[Any]:
            ids = recorded(*raw)
            return [raw[x] if isinstance(x, int) else ids[x].numpy() for x in feeds]

        own = {field.name: getattr(net, field.name) for field in fields(Net)}
        own["inputs"] = _ports(net, feeds, made, sources)
        return IdNet(
            **own, raw_inputs=net.inputs, feeds=(*feeds,), sources=sources, from_raw=from_raw
        )

    # Only a trace tells which raw inputs and which ids the rest of the model reads.
    whole = fed_by([*places, *made])
    traced = tf.function(lambda *x: whole(x), autograph=False).get_concrete_function(*whole.specs)
    needed = {whole.feeds[place] for place in _read_by(traced.outputs, traced, len(whole.feeds))}
    needed |= set(places).difference(*sources.values())
    feeds = [feed for feed in whole.feeds if feed in needed]
    feeds.sort(key=lambda x: x if isinstance(x, int) else min(sources[x], default=len(places)))
    return fed_by(feeds)


def _ports(
    net: Net,
    feeds: Sequence[int | TextCall],
    made: Mapping[TextCall, Any],
    sources: Mapping[TextCall, Sequence[int]],
) -> tuple[Port, ...]:
    """Ids are named after the inputs that they are made from."""
    ports: list[Port] = []
    for feed in feeds:
        if isinstance(feed, int):
            ports.append(net.inputs[feed])
            continue
        stem = "_".join([*(net.inputs[place].name for place in sources[feed]), "ids"])
        taken = {port.name for port in (*net.inputs, *ports)}
        name = next(x for x in (f"{stem}_{n}" if n else stem for n in count()) if x not in taken)
        ports.append(Port(name, tuple(made[feed].shape[1:]), "int32", name))
    return tuple(ports)


def _at_sites(net: Net, hook: Callable[..., Any]) -> Any:
    """Route each call of a layer for text through `hook(site, layer, call, inputs)`."""
    calls = Counter[str]()

    def counted(path: str, layer: Any, call: Callable[..., Any], inputs: Any) -> Any:
        calls[path] += 1
        return hook(TextCall(path, calls[path]), layer, call, inputs)

    return hooked((x, partial(counted, path, x)) for path, x in text_layers(net).items())


def _ids(net: Net, *inputs: Any) -> dict[TextCall, Any]:
    found: dict[TextCall, Any] = {}

    def keep(site: TextCall, ids: Any) -> None:
        if isinstance(ids, tf.RaggedTensor):  # One more place keeps an empty text from having none.
            ids = tf.pad(ids.to_tensor(ABSENT), [[0, 0], [0, 1]], constant_values=ABSENT)
        found[site] = tf.cast(ids, tf.int32)

    def at_encoder(site: TextCall, layer: Any, call: Callable[..., Any], x: Any) -> Any:
        keep(site, ids_of(layer, call, x))
        return call(x)

    def record(site: TextCall, layer: Any, call: Callable[..., Any], x: Any) -> Any:
        if (encoder := encoder_of(layer)) is layer:
            return at_encoder(site, layer, call, x)
        if encoder.output_mode == "int":  # The layer pads and cuts the ids itself.
            keep(site, outputs := call(x))
            return outputs
        with hooked([(encoder, partial(at_encoder, site, encoder))]):
            return call(x)

    with _at_sites(net, record):
        net(inputs)
    return found


def _read_by(tensors: Iterable[Any], function: Any, most: int) -> list[int]:
    """Return which of a traced function's first `most` inputs these tensors are made from."""
    seen, waiting = set[Any](), [tensor.op for tensor in tensors]
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return [place for place, x in enumerate(function.inputs[:most]) if x.op in seen]
