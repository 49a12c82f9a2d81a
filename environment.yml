# In the checkout: micromamba create -f environment.yml && micromamba activate perflab
# With an NVIDIA driver, add JAX's CUDA build afterwards: pip install -c constraints.txt ".[cuda]"
name: perflab
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - jupyterlab
  # The frameworks come as wheels, so that torch, Triton and JAX are the tested set.
  - pip: ["-c constraints.txt", "-e ."]
