# The programs that pip cannot supply, and torch's CPU build. Python packages are in pyproject.toml:
# `make` installs them into this environment, or run `pip install -e .` yourself.
name: nbhelpers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - cmake>=3.26
  - ninja
  - shaderc  # glslc
  - pip
