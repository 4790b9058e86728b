import json
import struct
import zlib

import keras
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from keras import layers

import kerf
from kerf.core.quantized import Integers
from kerf.targets.packed import container
from tests.helpers import ROOT, Mystery, Subclassed, chain, noise, quick, same_weights

STORED = ROOT / "tests" / "stored" / "packed-v1.kerf"


def entropy_bytes(values):
    shares = np.unique(values, return_counts=True)[1] / values.size
    return -values.size * (shares * np.log2(shares)).sum() / 8


def sealed(manifest, raw, coded):
    """A file with a valid header and checksum, made from docs/packed.md alone."""
    sections = [zlib.compress(manifest), raw, coded]
    content = struct.pack("<4sHIQQ", b"\x89KRF", 1, *map(len, sections)) + b"".join(sections)
    return content + struct.pack("<I", zlib.crc32(content))


def opened(content):
    first, second, _ = struct.unpack("<IQQ", content[6:26])
    body = content[26:-4]
    return zlib.decompress(body[:first]), body[first : first + second], body[first + second :]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("packed") / "model.kerf"


@settings(max_examples=60)
@given(
    st.lists(
        arrays(
            st.sampled_from(["float32", "float16", "float64", "int64", "uint8", "bool"]),
            array_shapes(min_dims=0, min_side=0, max_side=9),
        ),
        max_size=4,
    )
)
def test_any_tensors_come_back_bit_for_bit(scratch, tensors):
    tensors = [*tensors, np.array([-0.0, np.nan, 1e-40], ml_dtypes.bfloat16)]
    container.write(scratch, {}, dict(zip("abcde", tensors, strict=False)), {})
    back = container.read(scratch, 10**6)[1].values()
    assert [(t.dtype, t.shape, t.tobytes()) for t in back] == [
        (t.dtype, t.shape, t.tobytes()) for t in tensors
    ]


@pytest.mark.parametrize("kind", ["2 bits", "8 bits", "mostly zero", "codebook", "sparse"])
def test_the_size_is_within_a_tenth_of_the_entropy(scratch, kind):
    spread = {"2 bits": 0.8, "8 bits": 30, "mostly zero": 0.25}.get(kind, 2)
    values = np.rint(spread * noise(2000, 20)).clip(-127, 127).astype(np.int8)
    form = Integers(values, 1 + np.abs(noise(1, 20)))
    weight, forms, floor = form.floats(), {"w": form}, entropy_bytes(values)
    if kind == "codebook":
        weight, forms = np.cbrt(values.astype(np.float32)), {}
    if kind == "sparse":
        weight, forms = np.where(values > 2, noise(2000, 20, seed=1), np.float32(0)), {}
        # A Gaussian float32 holds 26.5 bits.
        floor = entropy_bytes(values > 2) + np.count_nonzero(weight) * 26.5 / 8
    container.write(scratch, {}, {"w": weight}, forms)
    assert floor < scratch.stat().st_size < 1.1 * floor + 250
    assert container.read(scratch, 10**6)[1]["w"].tobytes() == weight.tobytes()


def test_a_file_of_version_1_still_opens():
    model = kerf.load(STORED)
    grid, table, sparse = (layer.kernel.numpy() for layer in model.layers)
    counts = np.arange(32 * 32).reshape(32, 32)
    np.testing.assert_array_equal(grid, (counts % 3 - 1) * np.arange(1, 33) / 4)
    np.testing.assert_array_equal(table, (counts % 5) ** 2 / 8)
    np.testing.assert_array_equal(sparse, counts * (counts % 3 == 0))


@given(st.data())
def test_a_cut_off_or_changed_file_is_refused(scratch, data):
    content = bytearray(STORED.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= data.draw(st.integers(1, 255))
    scratch.write_bytes(content)
    with pytest.raises(kerf.KerfError, match=r"damaged|not a packed|Upgrade"):
        kerf.load(scratch)


@settings(max_examples=150)
@given(st.data())
def test_nonsense_behind_a_valid_checksum_is_refused_or_read_as_described(scratch, data):
    text, raw, coded = opened(STORED.read_bytes())
    manifest = json.loads(text)
    junk = st.sampled_from([-1, 0, 7, 2**70, 1.5, None, "", "AAA=", "grid", [], [3], [[1]], {}])
    owner = data.draw(st.sampled_from([*manifest["tensors"], manifest["tables"]]))
    owner[data.draw(st.integers(0, len(owner) - 1))] = data.draw(junk)
    scratch.write_bytes(sealed(json.dumps(manifest).encode(), raw, coded))
    try:
        weights = container.read(scratch, 10**6)[1]
    except kerf.KerfError:
        return
    assert [list(w.shape) for w in weights.values()] == [e[2] for e in manifest["tensors"]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"float32",[32,32]', b'"float32",[3200000,3200000]', "higher max_memory"),
        (b'"float32",[32,32]', b'"float32",[9000,9000]', "wrong length"),
        (b'"units":32', b'"units":3200000000', "don't fit its architecture|incompatible with"),
        (b'"Dense"', b'"Lambda"', "allow_code=True"),
        (b'"model":{', b'"model":{"compile_config":{"class_name":"Lambda"},', "allow_code=True"),
        (b'"model":{', b'"model":7,"x":{', "holds no model"),
        (b'"model":', b" " * 2**26 + b'"model":', "absurdly long"),
    ],
    ids=["weights", "symbols", "architecture", "code", "compiled code", "no model", "manifest"],
)
def test_an_absurd_file_is_refused_before_it_takes_memory(scratch, old, new, message):
    text, raw, coded = opened(STORED.read_bytes())
    scratch.write_bytes(sealed(text.replace(old, new), raw, coded))
    with pytest.raises(kerf.KerfError, match=message):
        kerf.load(scratch)


def test_an_argument_that_only_a_later_keras_has_is_dropped_if_it_is_off(scratch):
    text, raw, coded = opened(STORED.read_bytes())
    later = b'"units":32,"novelty":%s,"novelty_rate":0.9'
    scratch.write_bytes(sealed(text.replace(b'"units":32', later % b"false"), raw, coded))
    assert same_weights(kerf.load(scratch), kerf.load(STORED))
    scratch.write_bytes(sealed(text.replace(b'"units":32', later % b"true"), raw, coded))
    with pytest.raises(kerf.KerfError):
        kerf.load(scratch)


def test_a_later_version_asks_for_an_upgrade(scratch):
    scratch.write_bytes(b"\x89KRF\x02\x00" + STORED.read_bytes()[6:])
    with pytest.raises(kerf.KerfError, match=r"version 2.*Upgrade Kerf"):
        kerf.load(scratch)


@pytest.mark.parametrize("learner", ["weight-sparse", "channel-pruned", "non-uniform-quant"])
def test_any_learners_result_loads_and_can_be_compressed_again(convnet, digits, tmp_path, learner):
    result = quick(convnet, digits, learner=learner, exports="packed", output_dir=tmp_path)
    assert same_weights(kerf.load(tmp_path), result.model)
    again = quick(tmp_path / "model.kerf", digits, learner="full-prec")
    assert again.report["before"]["metric"] == result.report["after"]["metric"]


def test_a_users_own_classes_must_be_named(tmp_path):
    x = noise(64, 6)
    for name, model in {"Mystery": chain((6,), Mystery()), "Subclassed": Subclassed()}.items():
        wanted = model(x)
        quick(model, x, learner="full-prec", exports="packed", output_dir=tmp_path / name)
        with pytest.raises(kerf.KerfError, match=f"'{name}'.*custom_objects"):
            kerf.load(tmp_path / name)
        known = {"Mystery": Mystery, "Subclassed": Subclassed}
        np.testing.assert_array_equal(kerf.load(tmp_path / name, custom_objects=known)(x), wanted)


def test_adapted_layers_keep_what_they_learned(tmp_path):
    x = np.random.default_rng(0).integers(100, 110, (64, 3))
    lookup, norm = layers.IntegerLookup(), layers.Normalization(axis=None)
    lookup.adapt(x)
    norm.adapt(3 + noise(50, 3, 4))
    model = keras.Sequential(
        [keras.Input((3,), dtype="int64"), lookup, layers.Embedding(12, 4), norm]
    )
    quick(model, x, learner="full-prec", exports="packed", output_dir=tmp_path)
    np.testing.assert_array_equal(kerf.load(tmp_path)(x), model(x))
