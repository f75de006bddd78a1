#!/usr/bin/env bash
# build.sh DIR        exports kernels.py to DIR/bundle and builds DIR/app. It needs no GPU.
# build.sh DIR lazy   builds DIR/lazy, which embeds Python and needs no bundle.
# TARGETS lists the GPUs, by default sm_90. PYTHON is one that has ferrule. CXX and CXXFLAGS count too.
set -euo pipefail
if [ $# -lt 1 ] || [ $# -gt 2 ] || [[ $1 == -* ]] || [[ ! ${2:-app} =~ ^(app|lazy)$ ]]; then
    sed -n '2,4s/^# //p' "$0" >&2
    exit 2
fi
here=$(cd "$(dirname "$0")" && pwd) program=${2:-app}
mkdir -p -- "$1"
out=$(cd "$1" && pwd)

if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    if ! python3 -c 'import ferrule' 2>/dev/null; then
        "$here/../../dev" install
        PYTHON=$here/../../.venv/bin/python
    fi
fi

if [ "$program" = lazy ]; then
    package=(-DFerrule_DIR="$("$PYTHON" -m ferrule export --cmake-dir)")
    package+=(-DPython3_EXECUTABLE="$("$PYTHON" -c 'import sys; print(sys.executable)')")
else
    targets=()
    for target in ${TARGETS:-sm_90}; do targets+=(--target "$target"); done
    "$PYTHON" -m ferrule export "$here/kernels.py" -o "$out/bundle" "${targets[@]}"
    package=(-Dkernels_DIR="$out/bundle")
fi

if command -v cmake >/dev/null || [ "$program" = lazy ]; then
    cmake -S "$here" -B "$out/build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_RUNTIME_OUTPUT_DIRECTORY="$out" "${package[@]}" >/dev/null
    cmake --build "$out/build" --target "$program" --parallel "$(nproc)" >/dev/null
else # a bundle also builds without CMake
    "${CXX:-c++}" -std=c++17 -O2 ${CXXFLAGS:-} -I"$out/bundle/include" -DFERRULE_BUNDLE_FOLDER="\"$out/bundle\"" \
        "$here/app.cpp" "$out"/bundle/src/*.cpp -ldl -pthread -o "$out/app"
fi
echo "Built $out/$program"
