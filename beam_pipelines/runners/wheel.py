"""Packs the running code as a wheel for Dataflow's workers.

It is made from the imported packages, so a checkout and an installed copy stage alike, with no
build tool and no download.
"""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

import beam_pipelines

# Workers import these beside Beam. TensorFlow is needed only where the job is launched.
_WORKER_PACKAGES = (
    "absl-py",
    "backports.zstd",
    "defusedxml",
    "ekphrasis",
    "google-cloud-storage",
    "google-crc32c",
    "jinja2",
    "langcodes",
    "more-itertools",
    "msgspec",
    "numpy",
    "openpyxl",
    "openvino",
    "orjson",
    "py3langid",
    "pyarrow",
    "regex",
    "scipy",
    "sentencepiece",
    "tokenizers",
    "tqdm",
    "wordfreq",  # The image also runs `compact`, whose report leaves out everyday words.
    "xxhash",
)


def build_wheel(folder: Path) -> Path:
    """Writes the wheel into `folder`, and returns its path.

    Its requirements are pinned to the versions installed here, so that the workers normalize text
    exactly as this machine would.
    """
    version = metadata.version("rondine")
    package = Path(beam_pipelines.__file__).parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.suffix in (".py", ".html")
    }
    dist_info = f"rondine-{version}.dist-info"
    files[f"{dist_info}/METADATA"] = _lines(
        "Metadata-Version: 2.1",
        "Name: rondine",
        f"Version: {version}",
        *(f"Requires-Dist: {name}=={metadata.version(name)}" for name in _WORKER_PACKAGES),
    )
    files[f"{dist_info}/WHEEL"] = _lines(
        "Wheel-Version: 1.0", "Generator: rondine", "Root-Is-Purelib: true", "Tag: py3-none-any"
    )
    files[f"{dist_info}/RECORD"] = _lines(
        *(f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()),
        f"{dist_info}/RECORD,,",
    )
    wheel = folder / f"rondine-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _digest(content: bytes) -> str:
    """Returns the SHA-256 in the form that a wheel's RECORD has."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


if __name__ == "__main__":  # The Dockerfile and the Makefile install what this prints.
    print(*_WORKER_PACKAGES)
