"""This module reads a Keras 2 SavedModel's layers and weights, without running its graph."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from kerf.core.errors import KerfError
from kerf.nets.configs import code_in, entries
from kerf.nets.keras2.packages import require_keras2

_GRAPH = "saved_model.pb"
_METADATA = "keras_metadata.pb"
_LOOKUPS = ("IntegerLookup", "StringLookup", "TextVectorization")


def find(path: Path) -> Path | None:
    """Return the SavedModel at this path, or the newest version in a TF-Serving directory."""
    if path.name == _GRAPH and path.is_file():
        return path.parent
    if (path / _GRAPH).is_file():
        return path
    versions = [graph.parent for graph in path.glob(f"*/{_GRAPH}")] if path.is_dir() else []
    if len(versions) > 1 and not all(folder.name.isdecimal() for folder in versions):
        names = ", ".join(sorted(folder.name for folder in versions))
        raise KerfError(f"{path} holds several SavedModels: {names}. Give one of them.")
    return max(versions, key=lambda folder: (len(folder.name), folder.name), default=None)


def architecture(folder: Path) -> dict[str, Any] | None:
    """Return the model's class and config, or None where Keras 2 recorded no layers."""
    if (folder / _METADATA).is_file():
        require_keras2(folder)
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        nodes = SavedMetadata.FromString((folder / _METADATA).read_bytes()).nodes
        texts = [node.metadata for node in nodes if node.node_path == "root"]
    else:  # Before TensorFlow 2.5 it went with the graph's root object.
        graphs = SavedModel.FromString((folder / _GRAPH).read_bytes()).meta_graphs
        texts = [n.user_object.metadata for g in graphs for n in g.object_graph_def.nodes[:1]]
    root = json.loads(texts[0]) if texts and texts[0] else {}
    if not (root.get("config") or {}).get("layers"):
        return None
    return {"class_name": root["class_name"], "config": root["config"]}


def load(folder: Path, config: Any, objects: Mapping[str, Any], allow_code: bool) -> Any:
    """Return the Keras 2 model. The caller has refused a config with code, unless it's allowed."""
    import tf_keras

    kinds = (entry.get("class_name") for entry in entries(config))
    lookup = next((kind for kind in kinds if kind in _LOOKUPS), None)
    if lookup and not allow_code:
        raise KerfError(
            f"{folder} has a {lookup} layer, and reading its vocabulary runs the graph that comes "
            "with the file. If you trust it, pass --allow_code."
        )
    if lookup or code_in(config):
        return tf_keras.models.load_model(str(folder), dict(objects), compile=False)
    model = tf_keras.models.model_from_json(json.dumps(config), dict(objects))
    status = model.load_weights(str(folder / "variables" / "variables"))
    status.expect_partial().assert_existing_objects_matched()  # The optimizer's state is left.
    return model
