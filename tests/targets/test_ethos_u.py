"""The files are compiled by Vela, whose figures the budgets are held to."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

from kerf.core.workload import Workload
from kerf.targets.checking import write_checked
from kerf.targets.ethos_u import ACCELERATORS, EthosU
from kerf.targets.litert.integer.flatbuffer import File
from tests.helpers import chain_for, noise, quick
from tests.targets.exporting import net_of, rounded

pytest.importorskip("ethosu")


def test_auto_meets_the_flash_that_vela_itself_prints(convnet, digits, tmp_path):
    options = {"learner": "auto", "max_bytes": 4000, "exports": "ethos-u"}
    report = quick(convnet, digits, output_dir=tmp_path / "run", **options).report
    file = report["files"]["ethos-u"]
    command = ["-m", "ethosu.vela", "run/model.tflite", "--accelerator-config", "ethos-u55-128"]
    printed = subprocess.check_output([sys.executable, *command], cwd=tmp_path, text=True)
    (kib,) = re.findall(r"Off-chip Flash used +([\d.]+) KiB", printed)
    assert file["flash_bytes"] == pytest.approx(1024 * float(kib), abs=6)
    assert 3400 < file["flash_bytes"] <= 4000 and file["metric"] > 0.8
    assert "CPU operators = 0 " in printed and file["cpu_ops"] == {}
    compiled = (tmp_path / "run/model_vela.tflite").read_bytes()
    assert [x.customCode for x in File(compiled).model.operatorCodes] == [b"ethos-u"]
    assert f"KERF_MODEL_BYTES {len(compiled)}\n" in (tmp_path / "run/micro/model.h").read_text()
    assert "resolver.AddEthosU()" in (tmp_path / "run/micro/op_resolver.h").read_text()


def test_zeros_and_few_values_are_priced_by_the_coder_and_auto_is_offered_both(convnet, digits):
    planner = chain_for(convnet, digits, learner="auto", deploy="ethos-u", max_bytes=4000).first
    levels = {unit.kind: unit.levels for unit in planner.units}
    assert levels["mixed-quant"][-1] == 2 and levels["weight-sparse"][-1] > 0.9
    kernel, values = planner.job.kernels[1], np.rint(40 * noise(2304)).clip(-127, 127)
    forms = (values, values * (np.abs(values) > 50), np.rint(values / 50) * 50)
    dense, sparse, few = (EthosU().kernel_bytes(kernel, 8, lambda x=x: x) for x in forms)
    assert 2000 < dense < 2500 and max(sparse, few) < 0.4 * dense


def test_channel_pruned_meets_a_share_of_the_cycles(convnet, digits, tmp_path):
    options = {"learner": "channel-pruned", "keep_latency": 0.8, "exports": "ethos-u"}
    file = quick(convnet, digits, output_dir=tmp_path, **options).report["files"]["ethos-u"]
    assert 0.5 < file["cycles"] / file["cycles_before"] <= 0.808


@pytest.mark.parametrize("accelerator", [ACCELERATORS[4], ACCELERATORS[-1]])
def test_a_4_bit_model_compiles_and_what_stays_on_the_cpu_is_named(tmp_path, accelerator):
    given = keras.Input((32,))
    net, x = net_of(keras.Model(given, ops.sin(layers.Dense(64)(given))), noise(40, 32))
    target = EthosU(EthosU.Options(accelerator=accelerator))
    notes = write_checked(target, net, tmp_path, x, rounded(net, 4, x))[2]
    assert notes.figures["kernel_types"] == {"int8": 1} and "SIN" in notes.figures["cpu_ops"]
    assert "to the CPU" in notes.notes[-1] and notes.figures["flash_bytes"] > 1000


def test_a_kernel_that_waits_for_its_weights_is_faster_with_fewer_values():
    loads = [
        Workload(False, positions, 9, 64, 64, bits) for positions in (16, 1024) for bits in (8, 2)
    ]
    waiting, fed, busy, still_busy = EthosU().exporter.simulate(loads)
    assert fed < 0.4 * waiting and still_busy > 0.9 * busy


def test_a_kernels_cycles_follow_its_work():
    loads = [Workload(False, 256, 9, inputs, 32, 8) for inputs in (16, 32)]
    half, whole = np.array(EthosU().exporter.simulate(loads)) * 500_000
    least = 256 * 9 * 32 * 32 / 128  # An Ethos-U55-128 multiplies 128 pairs in a cycle.
    assert least <= whole < 1.5 * least and half < 0.7 * whole
