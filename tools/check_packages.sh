#!/usr/bin/env bash
# Install the last commit in each way that users do, and run it outside the checkout.
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

git clone --quiet "$checkout" source
"${PYTHON:-python3}" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source > build.log || { cat build.log; exit 1; }
rm -rf source

for package in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
    echo "== $package"
    "${PYTHON:-python3}" -m venv --clear venv
    venv/bin/pip install --quiet "torch==${TORCH:-2.13.0}" "$package"
    venv/bin/shardinit selftest
    venv/bin/shardinit verify
done
