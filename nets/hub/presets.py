"""A preset is loaded as the task that it was trained for, with its head and its preprocessor."""

import importlib
import importlib.util
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import keras

from kerf.core.errors import KerfError
from kerf.nets.configs import code_in
from kerf.nets.limits import check_size
from kerf.nets.tree import layers_by_path
from kerf.utils import allocator
from kerf.utils.text import gist

_SCHEMES = ("hf://", "kaggle://")
_TASKS = {
    "ForSequenceClassification": "TextClassifier",
    "ForImageClassification": "ImageClassifier",
    "ForImageClassificationWithTeacher": "ImageClassifier",
    "ForCausalLM": "CausalLM",
    "LMHeadModel": "CausalLM",
}
"""The end of a Transformers architecture's name tells its task."""
_HEADS = (
    {"pooled_dense": "pre_classifier", "output_dense": "classifier"},
    {"pooled_dense": "classifier.dense", "output_dense": "classifier.out_proj"},
    {"output_dense": "classifier"},
)
"""These are the names that DistilBERT, RoBERTa and BERT give the layers of a classifier."""
_CONFIGS = ("config", "task", "preprocessor", "tokenizer", "image_converter", "audio_converter")


class Pretrained(NamedTuple):
    model: Any
    preprocessor: Any
    """A backbone has none of its own, so it comes beside the model."""


def is_preset(name: str) -> bool:
    folder = Path(name).expanduser()
    is_folder = (folder / "config.json").is_file() and not (folder / "saved_model.pb").exists()
    return name.startswith(_SCHEMES) or is_folder


def keras_hub() -> Any:
    """Import KerasHub, or say how to install it."""
    fix = 'Install it, with the Keras that it works on: pip install ".[hub]".'
    if not importlib.util.find_spec("keras_hub"):
        raise KerfError(f"This model needs KerasHub. {fix}")
    try:
        return importlib.import_module("keras_hub")
    except ImportError as error:
        raise KerfError(
            f"KerasHub fails to import on Keras {keras.__version__} ({gist(error, 120)}). {fix}"
        ) from error


def load_preset(name: str, allow_code: bool) -> Pretrained:
    models = keras_hub().models
    preset = _Preset(name if name.startswith(_SCHEMES) else str(Path(name).expanduser()))
    try:
        if not (config := preset.json("config.json")):
            raise KerfError(f"{name} has no config.json, so it is not a preset. Check the name.")
        own = "registered_name" in config
        kind = own and code_in([preset.json(f"{each}.json") for each in _CONFIGS])
        if kind and not allow_code:
            raise KerfError(
                f"{name} has a {kind} layer, and loading one runs code that comes with it. If "
                "you trust it, pass --allow_code."
            )
        check_size(parameters := preset.parameters(own), name)
        allocator.prepare_for(4 * parameters)
        if (task := _task_class(preset, config, models)) is None:
            backbone = models.Backbone.from_preset(preset.name)
            _set_epsilon(backbone, config)
            return Pretrained(backbone, _preprocessor_for(backbone, preset, models))
        if own or task is not models.TextClassifier:
            model = task.from_preset(preset.name)
        else:
            model = task.from_preset(preset.name, num_classes=len(config.get("id2label") or "01"))
            _load_head(model, preset)
        _set_epsilon(model, config)
        return Pretrained(model, model.preprocessor)
    except KerfError:
        raise
    except Exception as error:  # Hubs, converters and Keras each have errors of their own.
        raise KerfError(
            f"KerasHub can't load the preset {name} ({gist(error)}). Check the name and the "
            "connection, or build the model in a function and give that as module:function."
        ) from error


def preset_texts(name: str, files: Iterable[str]) -> dict[str, str]:
    """Return those of these files that a Transformers preset has. KerasHub's own have none."""
    preset = _Preset(name if name.startswith(_SCHEMES) else str(Path(name).expanduser()))
    try:
        if "model_type" not in (config := preset.json("config.json")) and config:
            return {}
        texts = {each: path.read_text("utf-8") for each in files if (path := preset.file(each))}
    except Exception as error:  # Hubs have errors of their own.
        raise KerfError(f"Can't read the preset {name} ({gist(error)}).") from error
    if not texts:
        raise KerfError(f"{name} has no config.json, so it is not a preset. Check the name.")
    return texts


def _set_epsilon(model: Any, config: dict[str, Any]) -> None:
    """KerasHub's converter for Llama leaves the norms at a default, which changes the answers."""
    for layer in layers_by_path(model).values() if "rms_norm_eps" in config else ():
        for name in {"epsilon", "layer_norm_epsilon"}.intersection(vars(layer)):
            setattr(layer, name, config["rms_norm_eps"])


class _Preset(NamedTuple):
    name: str

    def file(self, name: str) -> Path | None:
        """Return one of the preset's files, which KerasHub downloads and caches."""
        get_file = importlib.import_module("keras_hub.src.utils.preset_utils").get_file
        try:
            return Path(get_file(self.name, name))
        except FileNotFoundError:
            return None

    def json(self, name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := self.file(name)) else {}

    def parameters(self, own: bool) -> int:
        """Return a count that the model has at least, before its weights are fetched or built."""
        if own:
            return int(self.json("metadata.json").get("parameter_count") or 0)
        if index := self.json("model.safetensors.index.json"):
            return int(index.get("metadata", {}).get("total_size", 0)) // 4
        return path.stat().st_size // 4 if (path := self.file("model.safetensors")) else 0


def _task_class(preset: _Preset, config: dict[str, Any], models: Any) -> Any:
    """Return None for a preset that has only a backbone, or a head that KerasHub lacks."""
    if "registered_name" in config:
        if task := preset.json("task.json"):
            return keras.saving.get_registered_object(task["registered_name"])
        # A language model's head is its embedding, so its preset is just the backbone's.
        family = config["registered_name"].removesuffix("Backbone")
        return keras.saving.get_registered_object(f"{family}CausalLM")
    if "model_type" not in config:  # It is from timm.
        return models.ImageClassifier if config.get("num_classes") else None
    if preset.file("modules.json"):  # It is from Sentence Transformers.
        return models.TextEmbedder
    architecture = "".join(config.get("architectures", [])[:1])
    names = (task for end, task in _TASKS.items() if architecture.endswith(end))
    return getattr(models, name) if (name := next(names, None)) else None


def _preprocessor_for(backbone: Any, preset: _Preset, models: Any) -> Any:
    """Return that of the family's classifier, which makes just the backbone's inputs."""
    has_tokens = isinstance(backbone.input, dict) and "token_ids" in backbone.input
    kind = models.TextClassifierPreprocessor if has_tokens else models.ImageClassifierPreprocessor
    try:
        return kind.from_preset(preset.name)
    except (ValueError, FileNotFoundError):  # There is none, so the data must be ready as it is.
        return None


def _load_head(model: Any, preset: _Preset) -> None:
    """KerasHub leaves the head of a Transformers text classifier random."""
    from safetensors import safe_open

    if path := preset.file("model.safetensors"):
        with safe_open(path, "np") as file:
            stored = set(file.keys())
            for head in _HEADS:
                if all(hasattr(model, a) and f"{b}.weight" in stored for a, b in head.items()):
                    for ours, theirs in head.items():
                        kernel, bias = (
                            file.get_tensor(f"{theirs}.{x}") for x in ("weight", "bias")
                        )
                        getattr(model, ours).set_weights([kernel.T, bias])
                    return
    raise KerfError(
        f"Kerf can't find the classifier's head in {preset.name}, and KerasHub leaves it random. "
        "Build the model and set the head's weights in a function, and give module:function."
    )
