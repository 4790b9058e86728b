"""The tensors that `kerf compare` finds worst in the stock int8 MobileNetV3 are left unrounded.

LiteRT has no op that takes integers and gives floats, so a file for this test computes in float on
the stock file's weights, and rounds every other tensor as the stock file does.

Usage: python -m benchmarks.worst_tensors DATA_FOLDER OUT_FOLDER
"""

import json
import sys
import time
from collections.abc import Collection
from pathlib import Path

import numpy as np

from benchmarks.harness import Record
from benchmarks.hub_peers import loaded_case
from kerf.cli import configure_process

_TENSORS, _DRAWS = 10, 5


def main(data: Path, out: Path) -> Record:
    import tensorflow as tf

    from kerf.targets.litert import LiteRT
    from kerf.targets.litert.damage.forms import float_twin, named_like
    from kerf.targets.litert.id_exporter import IdExporter
    from kerf.targets.litert.integer.flatbuffer import Type
    from kerf.targets.litert.integer.ops import MOVING
    from kerf.targets.litert.integer.trials import with_rounding
    from kerf.targets.litert.ports import affine_of
    from kerf.targets.litert.running import loaded

    model, job = loaded_case("mobilenet", data)
    (images,), path = job.data.train.take(slice(None)).inputs, out / "stock.tflite"
    spec = tf.TensorSpec((1, *images.shape[1:]))
    model.export(str(out / "saved"), input_signature=[spec], verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(out / "saved"), ["serving_default"])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images)
    path.write_bytes(converter.convert())
    start = time.perf_counter()
    walk = IdExporter(LiteRT.Options()).walk(job, path)
    damage = sorted(walk.tensors(32).values(), key=lambda each: each.of_weights - each.share)
    seconds, content = time.perf_counter() - start, named_like(path.read_bytes(), job.net)
    graph, ranges = walk.file.model.subgraphs[0], {}
    rounding = (each for each in graph.operators if walk.file.name(each) not in MOVING)
    for number in (int(tensor) for operator in rounding for tensor in operator.outputs):
        if graph.tensors[number].type == Type.INT8:
            scale, zero = affine_of(graph.tensors[number])
            ranges[number] = ((-128 - zero) * scale, (127 - zero) * scale)

    def accuracy(floats: Collection[int]) -> float:
        rounded = {tensor: ends for tensor, ends in ranges.items() if tensor not in floats}
        file = loaded(with_rounding(float_twin(content), rounded), job.net)
        return 100 * job.evaluate(file, job.data.test)

    draws = (np.random.default_rng(n).choice([*ranges], _TENSORS, False) for n in range(_DRAWS))
    return {
        "original": 100 * job.evaluate(job.net.predict, job.data.test),
        "stock": 100 * job.evaluate(loaded(content, job.net), job.data.test),
        "none": accuracy(()),
        "worst": accuracy([each.pair.tensor for each in damage[:_TENSORS]]),
        "random": [accuracy(each.tolist()) for each in draws],
        "seconds": seconds,
    }


if __name__ == "__main__":
    configure_process(verbose=False)
    results = Path(sys.argv[2])
    (results / "report.json").write_text(json.dumps(main(Path(sys.argv[1]), results)))
