from pathlib import Path

from setuptools import find_packages, setup

README = Path(__file__).with_name("README.md")

setup(
    name="rondine",
    version="0.1.0",
    description="From raw social-media posts to a trained language model.",
    long_description=README.read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["beam_pipelines*", "trainer*", "configs"]),
    package_data={
        "configs": ["models/*.json", "recipes/*.flags", "samples/*"],
        "beam_pipelines.core.dataset.report": ["report.html"],
        "trainer.web": ["templates/*"],
    },
    install_requires=[
        "absl-py>=1.4",
        "apache-beam[gcp]~=2.78.0",
        "backports.zstd>=1.0",
        "cachetools>=5",
        "defusedxml>=0.7",
        "ekphrasis==0.5.4",  # The alberto profile is defined by this release's patterns.
        "google-cloud-storage>=3.1",
        "google-crc32c>=1.5",
        "huggingface-hub>=0.30",
        "jinja2>=3.1",
        "keras>=3.16,<4",
        "langcodes>=3.4",
        "ml-dtypes>=0.5",
        "more-itertools>=10.1",
        "msgspec>=0.19",
        "numpy>=2",
        "openpyxl>=3.1",
        "orjson>=3.10",
        "prometheus-client>=0.20",
        "py3langid~=0.4.0",  # Its model is read directly, to be run on many posts at once.
        "pyarrow>=19",
        "regex>=2025.9",
        "safetensors>=0.4",
        "scikit-learn>=1.6",
        "scipy>=1.13",
        "sentencepiece>=0.2.1",
        "tensorboard>=2.19",
        "tensorflow~=2.21.0",
        "tensorflow-transform~=1.21.0",
        "tokenizers>=0.22,<1",  # transformers 5 needs 0.x, and users want both.
        "tqdm>=4.66",
        "websockets>=15",
        "wordfreq>=3.1",
        "xxhash>=3.4",
    ],
    extras_require={
        "dask": ["apache-beam[dask]"],
        "gpu": ["tensorflow[and-cuda]"],
        "ui": ["gradio>=6.34,<7", "psutil>=6"],
        "test": [
            "bert-tensorflow",
            "build",
            "gcp-storage-emulator",
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "psutil",
            "pytest",
            "pytest-xdist",
            "ruff",
        ],
    },
    entry_points={
        "console_scripts": [
            "rondine-prepare = beam_pipelines.prepare:main",
            "rondine-normalize = beam_pipelines.normalize:main",
            "rondine-stream = beam_pipelines.stream:main",
            "rondine-dataset = beam_pipelines.dataset:main",
            "rondine-train = trainer.train:main",
            "rondine-finetune = trainer.finetune:main",
            "rondine-distill = trainer.distill:main",
            "rondine-predict = trainer.predict:main",
            "rondine-convert = trainer.convert:main",
            "rondine-ui = trainer.ui:main",
        ]
    },
)
