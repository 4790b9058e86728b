import ast
import re
from pathlib import Path

import keras
import pytest
from keras import layers

import kerf
from kerf.nets.internals import TESTED_KERAS, compile_arguments
from tests.helpers import ROOT, chain, noise, quick


def test_a_keras_that_lacks_a_private_attribute_gets_a_clear_error():
    model = chain((4,), layers.Dense(2))
    del model._functional._nodes_by_depth
    with pytest.raises(kerf.KerfError, match=r"_nodes_by_depth.*tested with Keras 3\.12 to 3\.\d+"):
        quick(model, noise(20, 4))


def test_the_oldest_keras_named_is_the_one_that_is_tested():
    assert f"keras=={TESTED_KERAS[0]}." in (ROOT / ".ci/oldest").read_text()


def test_the_objects_that_compile_was_given_are_found():
    model, loss = chain((4,), layers.Dense(2)), keras.losses.Huber(2.0)
    assert compile_arguments(model) == {}
    model.compile(loss=loss)
    assert compile_arguments(model)["loss"] is loss


def private_uses(source):
    """What this code imports from keras.src, and the names that it reads on other objects."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and "keras.src" in ast.unparse(node):
            yield "keras.src"
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield "keras.src" if ast.unparse(node) == "keras.src" else node.attr
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|set|has)attr", ast.unparse(node.func)
        ):
            yield from re.findall(r"'(_[a-z]\w*)'", ast.unparse(node.args[1]))


def test_no_other_file_uses_a_private_name_of_keras():
    theirs = {"keras.src"}
    for folder in ("layers", "models", "ops", "trainers", "losses", "metrics", "backend/common"):
        for path in (Path(keras.__file__).parent / "src" / folder).rglob("*.py"):
            theirs.update(re.findall(r"\.(_[a-z]\w*)", path.read_text("utf-8")))
    for sample in ("x._functional", "getattr(x, '_keras_history')", "from keras.src import ops"):
        assert theirs.intersection(private_uses(sample))
    folders = [path.parent for path in ROOT.glob("*/__init__.py")]
    ours = {
        path for f in folders if f.name not in ("tests", "benchmarks") for path in f.rglob("*.py")
    }
    assert ROOT / "nets/rewrite.py" in ours
    for path in ours - {ROOT / "nets/internals.py"}:
        source = path.read_text("utf-8")
        own = {"_replace", "_asdict", "_fields", *re.findall(r"(?:self\.|def )(_\w+)", source)}
        own.add("_initialize")  # TensorFlow's resources have this method too.
        assert theirs.intersection(private_uses(source)) <= own, f"{path}: use nets/internals.py"
