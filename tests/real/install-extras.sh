#!/bin/bash
# install-extras.sh FOLDER: Ray and oneCCL beside install.sh's vLLM, which sees them only in the tests that want them.
set -euo pipefail
[ -e "$1/extras/installed" ] && exit 0
python3 -m pip install --quiet --upgrade --no-deps --target "$1/extras" ray==2.61.0 msgpack
python3 -m pip install --quiet --ignore-installed --no-deps --prefix "$1/extras/oneccl" oneccl-cpu==2021.15.2
touch "$1/extras/installed"
