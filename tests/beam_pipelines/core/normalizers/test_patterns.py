"""The patterns load quietly."""

import subprocess
import sys


def test_compiling_ekphrasis_shows_no_warning(tmp_path):
    """A folder of its own for bytecode makes Python compile every module again."""
    code = "from beam_pipelines.core.normalizers.patterns import token_pattern; token_pattern()"
    command = [sys.executable, "-Walways", f"-Xpycache_prefix={tmp_path}", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "escape" not in result.stderr
