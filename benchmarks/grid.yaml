# The sweep behind the charts in notebooks/07_compare.ipynb.
recipe: [lean, calibrated]
backends: xnnpack
prompt_lengths: [32, 128, 512]
