# The same pins as envs/run uses. After creating it, add nanbench itself: pip install --no-deps .
name: nanbench
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - pip: [-r requirements.txt]
