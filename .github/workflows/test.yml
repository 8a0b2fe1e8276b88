name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  gpu:
    # Set the repository variable GPU_RUNNER to "true" once a runner is registered.
    # Pull requests are left out because they would run anyone's code on that machine.
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    # The tests fill whole cards.
    concurrency: gpu-runner
    steps:
      - uses: actions/checkout@v4
      - run: docker build -f Dockerfile.gpu -t oomguard-gpu .
      - run: docker run --rm --gpus all --pid=host oomguard-gpu
