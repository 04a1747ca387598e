import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    """The output of a command that must succeed."""
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=False, **options
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout
