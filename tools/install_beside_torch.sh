#!/usr/bin/env bash
# install_beside_torch.sh PYTHON VENV [WHEELS]: make a venv for `make gpu` that borrows the packages
# of PYTHON, and leaves them as they are. With a folder of wheels, no registry is asked.
set -euo pipefail
python=$1 venv=$2 wheels=${3:-}
if [ -n "$wheels" ]; then
    if ! compgen -G "$wheels/*.whl" > /dev/null; then
        echo "$wheels holds no wheels. Fill it with: make gpu-wheels WHEELS=$wheels" >&2
        exit 1
    fi
    export PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_FIND_LINKS
    PIP_FIND_LINKS=$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).resolve().as_uri())' "$wheels")
fi
torch=$("$python" -c 'import importlib.metadata as m; print(m.version("torch"))')

# --system-site-packages would miss the packages of a Python that is itself in a venv.
"$python" -m venv "$venv"
"$python" - "$venv"/lib/python*/site-packages <<'END'
import pathlib, sys

folders = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
pathlib.Path(sys.argv[1], "borrowed.pth").write_text("".join(lines))
END
export PATH=$venv/bin:$PATH

cd "$(dirname "$0")/.."
python -m pip install --quiet "torch==$torch" -r requirements/gpu/tools.txt -r requirements/gpu/needs-torch.txt
python -m pip install --quiet --no-build-isolation "torch==$torch" --editable .
