#!/usr/bin/env bash
# Check the pinned vectors, run the GPU tests, and write the GPU section of docs/performance.md.
# $PYTHON's own packages are used and left as they are. What is missing goes into .venv-gpu,
# from the folder $WHEELS if that is set.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=$PWD/.venv-gpu

"$python" - <<'END'
import importlib.util, sys

if importlib.util.find_spec("torch") is None:
    sys.exit(f"{sys.executable} has no torch. Name a Python that has: make gpu PYTHON=...")
import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} of {sys.executable} finds no CUDA or ROCm device.")
END

tools/install_beside_torch.sh "$python" "$venv" "${WHEELS:-}"
export PATH=$venv/bin:$PATH

python -m shardinit selftest
# Only these files, since collecting the others would import their libraries.
grep -rlE --include='test_*.py' 'mark\.gpu' tests | sort | xargs python -m pytest -m gpu
python -m benchmarks gpu
echo "Done in $SECONDS s."
