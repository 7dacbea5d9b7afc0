name: nbhelpers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - cmake>=3.26
  - ninja
  - shaderc
  - pip
