"""Four folders at the top of the repository install inside `kerf`, in place of their stubs."""

import re
import site
import sys
from importlib import metadata
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
FOLDERS = ["learners", "nets", "rl_agents", "utils"]
PACKAGES = find_packages(str(ROOT), include=[*FOLDERS, *(f"{name}.*" for name in FOLDERS)])
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "kerf/__init__.py").read_text("utf-8"))[0]
OLDEST_TENSORFLOW, NEWEST_TENSORFLOW = (2, 18), (2, 22)
TFLITE_MICRO = "tflite-micro>=0.dev20260901000000"  # It has only dated pre-releases.
VELA = "ethos-u-vela>=5.2,<6"
HUB = [
    "huggingface_hub",
    "keras-hub>=0.32,<0.33",
    "keras>=3.15,<3.16",  # KerasHub 0.32 fails to import on 3.16.
    "safetensors",
    "tokenizers<1",  # Its byte-pair tokenizers use names that 1.0 removed.
]
FOR_KERAS_2 = [
    "tensorflow-model-optimization",
    # It imports distutils, which setuptools supplies from 3.12 on.
    'setuptools; python_version >= "3.12"',
]


def tensorflow_requirements() -> list[str]:
    """Keep the TensorFlow that is installed. The newest tf_keras would replace it with its own."""
    # pip hides the environment's packages from a build, but not their folders.
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    for name in ("tensorflow", "tensorflow-cpu"):
        for found in metadata.distributions(name=name, path=folders):
            major, minor = map(int, found.version.split(".")[:2])
            if not OLDEST_TENSORFLOW <= (major, minor) <= NEWEST_TENSORFLOW:
                sys.exit(f"Kerf needs TensorFlow 2.18 to 2.22, and {found.version} is installed.")
            # tf_keras asks for `tensorflow` by name, which pip would install over tensorflow-cpu.
            keras_2 = [f"tf_keras=={major}.{minor}.*", *FOR_KERAS_2] if name == "tensorflow" else []
            return [f"{name}=={found.version}", *keras_2]
    return ["tensorflow>=2.18,<2.23", "tf_keras", *FOR_KERAS_2]


setup(
    name="kerf-compress",  # On PyPI, `kerf` is another project.
    version=VERSION,
    description="Automatic model compression for TensorFlow 2 and Keras 3",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=sorted(
        {*find_packages(str(ROOT), include=["kerf", "kerf.*"]), *(f"kerf.{x}" for x in PACKAGES)}
    ),
    package_dir={"kerf": "kerf", **{f"kerf.{name}": name for name in FOLDERS}},
    package_data={
        "kerf": ["py.typed"],
        "kerf.reports": ["page.css"],
    },
    install_requires=[
        # These come first, or uv picks the newest h5py and then an old TensorFlow that allows it.
        *tensorflow_requirements(),
        "absl-py",
        "ai-edge-litert>=2.3,<2.5",
        "cachetools",
        "flatbuffers",
        "h5py",
        "keras>=3.12,<3.17",
        "ml_dtypes",
        "numpy",
        "pandas",
        "pillow",
        "rich",
        "scikit-learn",
        "scipy>=1.9",
        "tqdm",
    ],
    extras_require={
        "hub": HUB,
        "litert-lm": [*HUB, "litert-lm-api>=0.20,<0.21", "litert-lm-builder>=0.18,<0.19"],
        "micro": [TFLITE_MICRO],
        "ethos-u": [VELA],
        "tpe": ["optuna"],
        "benchmarks": ["gguf", "optuna", "pycocotools"],
        "dev": [
            "hypothesis",
            "ipykernel",
            "mypy",
            "nbclient",
            "optuna",
            "pycocotools",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=70.1",
            "tensorflow-serving-api",
            f'{TFLITE_MICRO}; sys_platform == "linux" and platform_machine == "x86_64"',
            VELA,
        ],
    },
    entry_points={"console_scripts": ["kerf = kerf.cli:main"]},
)
