"""A table's cells are read without the spaces around them, which a model's vocabulary may have.

`pd.read_csv` keeps the space after a comma, and a lookup that was adapted to it knows no bare word.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kerf.core.column import Column
from kerf.core.data import Data, Samples


def with_spaces(data: Data, vocabularies: Mapping[str, Sequence[str]]) -> Data:
    """Spell the cells of each input as its vocabulary does."""
    spellings = {name: _spellings(words) for name, words in vocabularies.items()}

    def respelled(samples: Samples) -> Samples:
        inputs = {name: _respelled(x, spellings.get(name)) for name, x in samples.inputs.items()}
        return replace(samples, inputs=inputs)

    return Data(*map(respelled, vars(data).values()))


def _spellings(words: Sequence[str]) -> dict[bytes, bytes]:
    """Map each bare word that the vocabulary lacks to its first form there, the commonest."""
    known = set(words)
    return {x.strip().encode(): x.encode() for x in reversed(words) if x.strip() not in known}


def _respelled(column: Column, spellings: Mapping[bytes, bytes] | None) -> Column:
    if not spellings or column.stripped is None:
        return column
    return column.mapped(np.frompyfunc(lambda cell: spellings.get(cell, cell), 1, 1))
