#!/usr/bin/env bash
# Download the wheels that `make gpu` needs, but not torch. They are for $PYTHON's version and platform.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} wheels=${1:?Name a folder: make gpu-wheels WHEELS=...}

dependencies=$("$python" - <<'END'
import tomllib

with open("pyproject.toml", "rb") as file:
    wanted = tomllib.load(file)["project"]["dependencies"]
print(*(each for each in wanted if not each.startswith("torch>")), sep="\n")
END
)
mapfile -t dependencies <<< "$dependencies"
download=("$python" -m pip download --quiet --only-binary :all: --dest "$wheels")
"${download[@]}" -r requirements/gpu/tools.txt "${dependencies[@]}"
"${download[@]}" --no-deps -r requirements/gpu/needs-torch.txt
