# For `snakemake --sdm conda`. conda.post-deploy.sh then adds the pins and nanbench itself.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - uv
