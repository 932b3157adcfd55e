#!/bin/bash
# run.sh FOLDER [PYTEST OPTIONS]: the tests on a real GPU. What they record goes to FOLDER/gpu-records.tar.gz.
# It installs beside $PYTHON and never into it: from .wheels if that exists, and otherwise from the package index.
set -euo pipefail
mkdir -p "$1"
out=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
mkdir "$scratch/gpu-records"
trap 'tar -czf "$out/gpu-records.tar.gz" -C "$scratch" gpu-records; rm -rf "$scratch"' EXIT

source=()
[ ! -d .wheels ] || source=(--no-index --find-links .wheels)
"$python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --target "$scratch/packages" \
    "${source[@]}" --requirement tests/gpu/requirements.txt

export PYTHONPATH=$PWD:$PWD/collectors:$PWD/watchdog:$scratch/packages PATH=$scratch/packages/bin:$PATH
export GPU_RECORDS=$scratch/gpu-records RECORDINGS=$scratch/gpu-records TRITON_CACHE_DIR=$scratch/triton PYTHONUNBUFFERED=1
# The machine's own plugins stay out, and a missing GPU fails: a run that skipped everything must not look green.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 NEEDS_GPU=1
"$python" -m pytest -p pytest_timeout -p no:cacheprovider --session-timeout 420 -m gpu -v -s tests/gpu "$@" 2>&1 |
    tee "$out/gpu-tests.log"
