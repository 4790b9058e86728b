"""These types describe report.json and `Result.report`. docs/run-folder.md explains the keys."""

from typing import Any, TypedDict


class BudgetReport(TypedDict):
    budget: float
    reached: float
    gap: float
    estimate: bool


class UnitReport(TypedDict):
    name: str
    kind: str
    shape: list[int]
    parameters: int
    original_level: float
    level: float


class TrialReport(TypedDict):
    source: str
    divergence: float
    dropped: bool
    refitted: float | None


class DropReport(TypedDict, total=False):
    share_of_8_bits: float
    drop: float
    margin: float
    by_agreement: bool
    of: str
    unit: str


class BlockReport(TypedDict):
    end: str
    before: float
    after: float


class LearnerFigures(TypedDict, total=False):
    blocks: list[BlockReport]
    budgets: dict[str, BudgetReport]
    tries: list[DropReport]
    average_bits: float
    activation_bits: int | None
    folded: list[str]
    trimmed: int


class StageReport(LearnerFigures):
    learner: str
    level: str
    units: list[UnitReport]
    skipped: dict[str, str]
    search: str | None
    trials: list[TrialReport]


class RecoveryReport(TypedDict, total=False):
    steps: int
    kept: bool
    distill_weight: float
    crop: bool
    flip: bool
    divergence_before: float
    divergence_after: float
    loss_curve: list[float]


class MetricFigures(TypedDict, total=False):
    metric: float
    metrics: dict[str, float]
    likeness: dict[str, dict[str, float]]


class ModelReport(MetricFigures, total=False):
    recall: dict[str, dict[str, float]]
    metric_with_8_bit_activations: float
    metrics_with_8_bit_activations: dict[str, float]
    """Only a report of version 1 has these two."""
    parameters: int
    nonzero_kernel_weights: int
    sparsity: float
    flops: int


class PortReport(TypedDict):
    name: str
    side: str
    low: float
    high: float


class GpuReport(TypedDict):
    ops: int
    taken: int
    refused: dict[str, str]


class LayerDamage(TypedDict):
    name: str
    snr_db: float
    share: float
    of_weights: float
    bits: int | None
    bytes: int
    milliseconds: float


class GenerationReport(TypedDict):
    scored_tokens: int
    perplexity: float
    perplexity_of_graph: float
    agreement: float
    threads: int
    prefill_tokens_a_second: float
    decode_tokens_a_second: float
    answers: list[dict[str, str]]


class TimingReport(TypedDict, total=False):
    batch: int
    threads: int
    processor: str


class FileReport(MetricFigures, total=False):
    skipped: str
    mismatch: str
    path: str
    largest_output_error: float
    bytes_before: int
    bytes: int
    activation_bits: int
    latency_ms_before: float
    latency_ms: float
    latency_ms_at_8_bits: float
    load_ms_before: float
    load_ms: float
    resident_bytes_before: int
    resident_bytes: int
    kernel_types: dict[str, int]
    float_ops: list[dict[str, Any]]
    activations: dict[str, int]
    port_ranges: list[PortReport]
    oldest_runtime: str
    gpu_delegate: GpuReport
    damage: list[LayerDamage]
    generation: GenerationReport
    ram_bytes_before: int
    ram_bytes: int
    flash_bytes_before: int
    flash_bytes: int
    compiled_bytes_before: int
    compiled_bytes: int
    cycles_before: int
    cycles: int
    estimated_ms: float
    accelerator: str
    cpu_ops: dict[str, int]


class SweepPoint(TypedDict, total=False):
    plan: str
    file: str
    timed_file: str
    metric: float
    bytes: int
    latency_ms: float


class _Scale(TypedDict, total=False):
    in_points: bool


class MetricReport(_Scale):
    name: str
    higher_is_better: bool


class OutputMetricReport(MetricReport):
    output: str
    held: bool
    standard_error: float
    standard_error_of_change: float


class Report(TypedDict):
    format: str
    version: int
    software: dict[str, str]
    model: str
    metric: MetricReport
    metrics: dict[str, OutputMetricReport]
    samples: dict[str, int]
    precision: str
    devices: int
    timing: TimingReport
    before: ModelReport
    after: ModelReport
    uncompressed: dict[str, int]
    stages: list[StageReport]
    recovery: RecoveryReport
    shortened: list[str]
    files: dict[str, FileReport]
    deploy: str
    shipped: str | None
    unmet: dict[str, str]
    warnings: list[str]
    seconds: dict[str, float]
    digests: dict[str, str]
    sweep: list[SweepPoint]
