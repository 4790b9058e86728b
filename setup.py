"""The package. The folders at the top of the repository install under one name, `kerf`."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
FOLDERS = [
    "core",
    "data_sources",
    "exporters",
    "learners",
    "nets",
    "reports",
    "rl_agents",
    "utils",
]
PACKAGES = find_packages(str(ROOT), include=[*FOLDERS, *(f"{name}.*" for name in FOLDERS)])
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "kerf/__init__.py").read_text("utf-8"))[0]

setup(
    name="kerf",
    version=VERSION,
    description="Automatic model compression for TensorFlow 2 and Keras 3",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=["kerf", *(f"kerf.{name}" for name in PACKAGES)],
    package_dir={"kerf": "kerf", **{f"kerf.{name}": name for name in FOLDERS}},
    package_data={"kerf": ["py.typed"]},
    install_requires=[
        "absl-py",
        "ai-edge-litert",
        "flatbuffers",
        "h5py",
        "keras>=3.8",
        "ml_dtypes",
        "numpy",
        "scikit-learn",
        "scipy",
        # tensorflow-model-optimization imports distutils, which setuptools supplies from 3.12 on.
        'setuptools; python_version >= "3.12"',
        "tensorflow>=2.18",
        "tensorflow-model-optimization",
        "tf_keras",
        "tqdm",
    ],
    extras_require={
        "dev": ["hypothesis", "mypy", "pytest", "pytest-xdist", "ruff", "setuptools>=70.1"]
    },
    entry_points={"console_scripts": ["kerf = kerf.cli:main"]},
)
