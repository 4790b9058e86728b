"""These are all the settings of a run. Each field is a flag and a keyword of `kerf.compress`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from kerf.config.aliases import translated
from kerf.config.options import Option, Range, bits_from_text, bytes_from_text, option
from kerf.core.errors import KerfError
from kerf.targets.registry import ACCELERATORS, DEFAULT, DEPLOYABLE, FOR_RAM, TARGETS
from kerf.utils.text import suggestion

T = TypeVar("T")
INPUT = "Model and data"
BUDGET = "Budget"
SPARSE = "weight-sparse"
CHANNELS = "channel-pruned"
QUANTIZATION = "Quantization"
SEARCH = "Search"
AGENT = "DDPG agent"
RECOVERY = "Fine-tuning"
RUNNING = "Long runs"
OUTPUT = "Output"

_COUNT = Range(1)
_POSITIVE = Range(0, with_low=False)
_SHARE = Range(0, 1)
_KEPT = Range(0, 1, with_low=False)
_BELOW_ONE = Range(0, 1, with_high=False)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    learner: str | None = option(
        None, INPUT, str, "the compression method",
        "{learners}; a chain such as channel-pruned,uniform-quant; or a plug-in's name or "
        "module:Class. Default: that of --plan, or else weight-sparse.")
    model: str | None = option(
        None, INPUT, str,
        "a .keras, .h5 or .kerf file, a SavedModel, a preset, module:function, or a built-in net",
        "A KerasHub preset is hf://NAME or a folder. The nets are "
        "lenet (default), mlp, resnet20, resnet32, resnet56, mobilenet-v1, mobilenet-v2.")
    custom_objects: tuple[str, ...] = option(
        (), INPUT, str, "the modules or .py files that define the model's own layers", many=True)
    allow_code: bool = option(
        False, INPUT, bool, "load Lambda layers and other code in the model file, which runs it")
    dataset: str | None = option(
        None, INPUT, str,
        "a .npz, .csv, .txt or TFRecord file, a folder of them or images, or module:function",
        "Or a built-in set: digits (default for built-in nets), mnist, fashion-mnist, cifar10.")
    data_dir: str | None = option(
        None, INPUT, str, "a folder that holds a built-in set's files, in place of a download")
    label_column: tuple[str, ...] = option(
        (), INPUT, str, "the columns of a table that hold labels, by name or place from 1",
        "-1 is the last. In TFRecords they are features. Default: none.", many=True)
    class_names: tuple[str, ...] = option(
        (), INPUT, str, "the classes in the model's order, or a file with one to a line",
        "Names with commas go in a file, or in a JSON list. Default: the labels' names, sorted.",
        many=True)
    encoding: str | None = option(
        None, INPUT, str, "the encoding of a .csv file, such as windows-1252", "Default: UTF-8.")
    input_scale: float | tuple[float, ...] | None = option(
        None, INPUT, float, "a factor for the input values, or one for each channel",
        "Default: 1, unless the model shows that it was trained on another scale.",
        one_or_many=True)
    input_offset: float | tuple[float, ...] = option(
        0.0, INPUT, float, "a number added to the scaled input values, or one for each channel",
        one_or_many=True)
    loss: str | None = option(
        None, INPUT, str, "a Keras loss name, or OUTPUT:NAME for each output",
        "Default: the compiled model's, or else inferred.")
    metric: str | None = option(
        None, INPUT, str, "a Keras metric name, or several, of which the first is the main one",
        "OUTPUT:NAME is for one output. loss, perplexity and edit_distance work too. Default: the "
        "compiled model's, or else inferred.")
    evaluate: str | None = option(
        None, INPUT, str, "your own function that judges a model, as file.py:function",
        "It takes (predict, batches), and returns a number or a dict of them.")
    ignore_label: int | None = option(
        None, INPUT, int, "a label that counts in no loss or metric, such as 255 or -1")
    class_weight: str | None = option(
        None, INPUT, str, "the weight of each class in the loss, by number or name",
        "Example: 0:1,1:20.")
    skip_layers: tuple[str, ...] = option(
        (), INPUT, str, "the layers to leave alone, by name or pattern", "Example: stem,block1_*.",
        many=True)
    rules: str | None = option(
        None, INPUT, str, "a JSON file of rules on what may be done to which layers",
        'Example: [{{"layers": "stem", "bits": 8}}, {{"type": "Dense", "skip": true}}].')
    skip_first_last: bool = option(False, INPUT, bool, "leave the first and the last layer alone")
    train_steps: int | None = option(
        None, INPUT, int, "the number of steps that train a built-in net",
        "Default: 30 epochs.", within=_COUNT)

    sparsity: float | None = option(
        None, BUDGET, float, "the share of weights to remove",
        "For {takers}. Default: 0.75, or all that an N:M pattern allows.", within=_BELOW_ONE)
    keep_flops: float | None = option(
        None, BUDGET, float, "the share of the FLOPs that may remain",
        "For {takers}. Default: 0.5, if no other budget is given.", within=_KEPT)
    keep_params: float | None = option(
        None, BUDGET, float, "the share of the parameters that may remain",
        "For {takers}. low-rank's default is 0.5.", within=_KEPT)
    keep_latency: float | None = option(
        None, BUDGET, float, "the share of the measured time that may remain",
        "For {takers}.", within=_KEPT)
    weight_bits: int | None = option(
        None, BUDGET, int, "the number of bits in each weight",
        "For uniform-quant (default: 8) and non-uniform-quant (default: 4).", within=Range(2, 8))
    average_bits: float | None = option(
        None, BUDGET, float, "the most bits that a weight may have on average",
        "For mixed-quant (default: 4, if no other budget is given) and non-uniform-quant.",
        within=Range(2, 8))
    max_bytes: int | None = option(
        None, BUDGET, int, "the largest size of the --deploy file, such as 45000 or 45KB",
        "For {takers}. KB is 1,000 bytes, and KiB 1,024.",
        within=_COUNT, parse=bytes_from_text)
    max_ram: int | None = option(
        None, BUDGET, int, "the most RAM that a microcontroller may need, such as 32KB",
        "For {takers}. It is TFLite Micro's arena, or the SRAM of an Ethos-U.",
        within=_COUNT, parse=bytes_from_text)
    max_drop: float | None = option(
        None, BUDGET, float, "the most of the metric to give up, such as 1 point of accuracy",
        "A run that loses more fails, and {takers} searches by it. A metric such as a squared "
        "error is in its own units, unless --relative_drop is on. Default: 1 with --serving_dir, "
        "and for {takers} if no other budget is given.", within=Range(0),
        parse=lambda text: text.strip().removesuffix("%"))
    relative_drop: bool = option(
        False, BUDGET, bool, "count --max_drop in percent of the original's error",
        "For a metric such as a squared error. It is on wherever --max_drop has its default.")
    keep_cost: float | None = option(
        None, BUDGET, float, "the share of a plug-in learner's own cost that may remain",
        "Default: 0.5.", within=_KEPT)

    sparsity_pattern: str = option(
        "unstructured", SPARSE, str, "the arrangement of the zeros",
        "unstructured; N:M, such as 2:4; or blocks of inputs x outputs, such as 4x1.")
    sparsity_schedule: str = option(
        "auto", SPARSE, str, "when the weights are removed",
        "polynomial finishes during fine-tuning; auto takes it for 200 steps or more.",
        choices=("auto", "one-shot", "polynomial"))

    channel_criterion: str = option(
        "reconstruction", CHANNELS, str, "the way that channels are chosen",
        choices=("reconstruction", "lasso", "l1"))
    channel_multiple: int | None = option(
        None, CHANNELS, int, "the number that channel counts are multiples of",
        "Default: 4, 8 or 16, by the layer's width.", within=_COUNT)
    latency_table: str | None = option(
        None, CHANNELS, str, "a file of timings for --keep_latency, in place of this machine's")
    measure_latency: str | None = option(
        None, CHANNELS, str, "a file to write this machine's timings for the model to",
        "Nothing is compressed. Command line only.")

    activation_bits: int | None = option(
        None, QUANTIZATION, int, "the number of bits in each activation of model.tflite",
        "8, 16, or 32 for float. Default: 8 where that keeps the answers, tensor by tensor.",
        parse=bits_from_text)
    activation_scales: str | None = option(
        None, QUANTIZATION, str, "where the scales of 8-bit activations come from",
        "dynamic takes each row's own range. Default: by-model, which chooses by measurement.",
        choices=("by-model", "calibrated", "dynamic"))
    granularity: str = option(
        "channel", QUANTIZATION, str, "the set of weights that share a scale",
        choices=("channel", "tensor", "bucket"))
    bucket_size: int = option(
        64, QUANTIZATION, int, "the number of weights in a bucket, as nearly as a kernel divides",
        within=Range(2))
    integer_io: bool = option(
        False, QUANTIZATION, bool, "give model.tflite int8 inputs and outputs, not float ones")
    uint8_io: bool = option(
        False, QUANTIZATION, bool, "give model.tflite uint8 ports, and let it take raw pixels",
        "It is --integer_io in the form that MediaPipe and ML Kit take.")

    search: str = option(
        "ddpg", SEARCH, str, "the way that each layer's level is chosen",
        choices=("ddpg", "uniform", "global", "sensitivity", "random", "tpe"))
    rollouts: int | None = option(
        None, SEARCH, int, "the number of plans that a search may score, probes included",
        "Default: 16, and 8 for each unit, up to 200; fewer for heavy models.", within=_COUNT)
    score_samples: int | None = option(
        None, SEARCH, int, "the number of validation samples that score a plan",
        "Default: 256, fewer for heavy models.", within=_COUNT)
    plan: str | None = option(
        None, SEARCH, str, "a plan.json to apply, or levels by layer, with no search")
    sweep: bool = option(
        False, SEARCH, bool, "also trace accuracy against bytes and latency, with a plan for each")
    sweep_points: int = option(
        8, SEARCH, int, "the number of budgets that --sweep tries", within=Range(2, 50))

    agent: str | None = option(
        None, AGENT, str, "an earlier run's folder or agent.json, whose agent starts the search")
    ddpg_patience: int = option(
        150, AGENT, int, "the number of plans with no gain of 2% after which the search stops",
        within=_COUNT)
    ddpg_hidden: tuple[int, ...] = option(
        (64, 64), AGENT, int, "the hidden sizes of the actor and the critic", within=_COUNT,
        many=True)
    ddpg_actor_rate: float = option(
        1e-3, AGENT, float, "the actor's learning rate", within=_POSITIVE)
    ddpg_critic_rate: float = option(
        2e-3, AGENT, float, "the critic's learning rate", within=_POSITIVE)
    ddpg_tau: float = option(
        0.01, AGENT, float, "the share by which the target networks follow", within=_SHARE)
    ddpg_gamma: float = option(1.0, AGENT, float, "the discount factor", within=_SHARE)
    ddpg_return_mix: float = option(
        0.98, AGENT, float, "the weight of the observed return in the critic's loss",
        within=_SHARE)
    ddpg_action_noise: float = option(
        0.15, AGENT, float, "the first spread of the noise on actions", within=_SHARE)
    ddpg_parameter_noise: float = option(
        0.02, AGENT, float, "the first relative spread of the noise on the actor's weights",
        within=_SHARE)
    ddpg_l2: float = option(0.0, AGENT, float, "the L2 penalty on both networks", within=Range(0))
    ddpg_dropout: float = option(
        0.0, AGENT, float, "the dropout rate of the hidden layers", within=_BELOW_ONE)
    ddpg_layer_norm: bool = option(True, AGENT, bool, "normalise the hidden layers")
    ddpg_batch_size: int = option(
        128, AGENT, int, "the number of transitions in an update", within=_COUNT)
    ddpg_buffer_size: int = option(
        20_000, AGENT, int, "the number of transitions remembered", within=_COUNT)

    calibration_samples: int | None = option(
        None, RECOVERY, int, "the number of training samples behind the closed-form refit",
        "Default: 1024, fewer for heavy models.", within=_COUNT)
    finetune_steps: int | None = option(
        None, RECOVERY, int, "the number of fine-tuning steps",
        "0 is the one-shot mode. Default: 1400, or 20 epochs if that is fewer, and none if the "
        "model has lost next to nothing.", within=Range(0))
    block_steps: int | None = option(
        None, RECOVERY, int, "the number of steps that fit each damaged block of a net",
        "Default: up to 200 for a net of 100 MFLOPs or more that isn't fine-tuned, or else 0.",
        within=Range(0))
    batch_size: int = option(64, RECOVERY, int, "the number of samples in a step", within=_COUNT)
    learning_rate: float | None = option(
        None, RECOVERY, float, "the peak size of a step on each weight",
        "Default: in proportion to each layer's weights.", within=_POSITIVE)
    distill_weight: float | None = option(
        None, RECOVERY, float, "the share of the loss that imitates the original, not the labels",
        "Default: 0.5, or 0.15 after pruning a model that its training labels can still teach.",
        within=_SHARE)
    augment: bool | None = option(
        None, RECOVERY, bool, "crop and flip the training images",
        "Default: whichever the original is indifferent to; crops only from 4 epochs on.")
    precision: str = option(
        "float32", RECOVERY, str, "the arithmetic of the kernels while searching and training",
        "auto takes bfloat16 for convolutional nets on CPUs that have it; on a GPU, ask for "
        "float16 or bfloat16. The files are the same type either way.",
        choices=("auto", "float32", "bfloat16", "float16"))
    seed: int = option(0, RECOVERY, int, "the seed of every random draw", within=Range(0, 2**31))

    effort: float = option(
        1.0, RUNNING, float, "a factor on the work that the defaults spend",
        "It scales the samples that calibrate and score, the roll-outs, the solvers' iterations "
        "and the steps of fine-tuning. Try 0.25 for a first look, and 4 or more on a GPU.",
        within=Range(0.01, 1000))
    time_limit: float | None = option(
        None, RUNNING, float, "the number of seconds that the whole run may take",
        "The search and the fine-tuning shorten to fit.", within=_POSITIVE)
    resume: bool = option(False, RUNNING, bool, "go on with the run in --output_dir")
    strategy: str | None = option(
        None, RUNNING, str, "the way to use several devices",
        "mirrored takes this machine's GPUs, and multi-worker the cluster in TF_CONFIG.",
        choices=("mirrored", "multi-worker"))

    output_dir: str | None = option(
        None, OUTPUT, str, "the run folder", "Default: a fresh one under runs/.")
    overwrite: bool = option(False, OUTPUT, bool, "replace an earlier run in --output_dir")
    exports: tuple[str, ...] | None = option(
        None, OUTPUT, str, "the files to write",
        "Default: the file of --deploy or --serving_dir, and model.keras after fine-tuning.",
        choices=tuple(TARGETS), many=True)
    deploy: str | None = option(
        None, OUTPUT, str, "the runtime whose file a budget is for",
        f"Default: {FOR_RAM} with --max_ram, or else {DEFAULT} for --max_bytes, --keep_latency and "
        "a search by --max_drop.", choices=DEPLOYABLE)
    accelerator: str | None = option(
        None, OUTPUT, str, "the Ethos-U NPU to compile for", "Default: ethos-u55-128.",
        choices=ACCELERATORS)
    chat_template: str | None = option(
        None, OUTPUT, str, "a Jinja file or a preset, for a language model's chats",
        "Default: that of --model's preset, or else the usual one for its special tokens.")
    serving_dir: str | None = option(
        None, OUTPUT, str, "a TF-Serving model directory, to add the next version to",
        "A model that fails --max_drop, which is 1 by default here, is not added.")
    serving_runtime: str = option(
        "portable", OUTPUT, str, "the form of the SavedModel",
        "portable runs on any server; low-memory keeps its weights compact in RAM too; x86 has "
        "oneDNN's integer kernels; litert adds a model.tflite for --prefer_tflite_model.",
        choices=("portable", "low-memory", "x86", "litert"))
    signatures: str | None = option(
        None, OUTPUT, str, "the SavedModel whose signatures clients call today, or none",
        "They are kept around the compressed model. Default: --model, if it is a SavedModel.")
    tensorboard: bool = option(False, OUTPUT, bool, "write the curves for TensorBoard too")
    include_samples: bool = option(
        False, OUTPUT, bool, "show a sample of the data in report.html and test_vector.c")
    latency_batch: int = option(
        1, OUTPUT, int, "the batch size at which files are timed", within=_COUNT)
    latency_threads: int = option(
        1, OUTPUT, int, "the number of threads with which files are timed", within=_COUNT)
    inspect: bool = option(
        False, OUTPUT, bool, "compress nothing, and tell where the bytes, FLOPs and time go",
        "Command line only.")
    quiet: bool = option(False, OUTPUT, bool, "show no progress")
    verbose: bool = option(False, OUTPUT, bool, "show TensorFlow's own logs")
    # fmt: on

    def __post_init__(self) -> None:
        for name, spec in OPTIONS.items():
            value = getattr(self, name)
            value = DEFAULTS[name] if value is None else spec.convert(name, value)
            if value == () and DEFAULTS[name] != ():
                raise KerfError(f"--{name} is {spec.help}, and needs at least one value.")
            object.__setattr__(self, name, value)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Settings":
        for name in (keywords := translated(keywords)):
            if name not in OPTIONS:
                raise KerfError(f"There is no setting {name!r}.{suggestion(name, OPTIONS)}")
        return cls(**keywords)

    def pick(self, kind: type[T], prefix: str = "", **resolved: Any) -> T:
        """Fill a stage's own dataclass of options. `resolved` values stand in for defaults."""
        values = {n.removeprefix(prefix): v for n, v in vars(self).items() if n.startswith(prefix)}
        values |= resolved
        names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
        return kind(**{name: values[name] for name in names if name in values})

    def changed(self, *groups: str) -> list[str]:
        """Return the settings of these groups that differ from their defaults."""
        return [
            name
            for name, spec in OPTIONS.items()
            if spec.group in groups and getattr(self, name) != DEFAULTS[name]
        ]


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in dataclasses.fields(Settings)}
DEFAULTS: dict[str, Any] = {f.name: f.default for f in dataclasses.fields(Settings)}
