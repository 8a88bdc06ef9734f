#!/usr/bin/env bash
# Snakemake runs a copy of this in the new environment. The Snakefile sets the two NANBENCH variables.
set -euo pipefail
python=$CONDA_PREFIX/bin/python
uv pip install -q --compile-bytecode --python "$python" -r "$NANBENCH_HOME/envs/requirements.txt"

# A link, so that the jobs run the very code that planned them, from a checkout or a wheel.
ln -sfn "$NANBENCH_PACKAGE" "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nanbench"
cat >"$CONDA_PREFIX/bin/nanbench" <<'LAUNCHER'
#!/bin/sh
exec "$(dirname "$0")/python" -m nanbench "$@"
LAUNCHER
chmod +x "$CONDA_PREFIX/bin/nanbench"
