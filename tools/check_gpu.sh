#!/usr/bin/env bash
# Check the pinned vectors, run the GPU tests, and write the GPU section of docs/performance.md.
# $PYTHON's own packages are used and left as they are. What is missing goes into .venv-gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=$PWD/.venv-gpu

torch=$("$python" - <<'END'
import importlib.metadata, importlib.util, sys

if importlib.util.find_spec("torch") is None:
    sys.exit(f"{sys.executable} has no torch. Name a Python that has: make gpu PYTHON=...")
import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} of {sys.executable} finds no CUDA or ROCm device.")
print(importlib.metadata.version("torch"))
END
)

# --system-site-packages would miss the packages of a Python that is itself in a venv.
"$python" -m venv "$venv"
"$python" - "$venv"/lib/python*/site-packages <<'END'
import pathlib, sys

folders = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
pathlib.Path(sys.argv[1], "borrowed.pth").write_text("".join(lines))
END
export PATH=$venv/bin:$PATH

tools=("scikit-build-core>=0.11" accelerate hypothesis matplotlib pytest pytest-timeout)
command -v cmake > /dev/null || tools+=(cmake)
python -m pip install --quiet "torch==$torch" "${tools[@]}"
python -m pip install --quiet --no-build-isolation "torch==$torch" --editable ".[transformers]"

python -m shardinit selftest
# Only these files, since collecting the others would import their libraries.
grep -rlE --include='test_*.py' 'mark\.gpu' tests | sort | xargs python -m pytest -m gpu
python -m benchmarks gpu
echo "Done in $SECONDS s."
