name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: ci/requirements*.txt
      - name: Install torch's CPU build, which the emulated GPU needs
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu \
            "$(grep ^torch== ci/requirements.txt)"
      - run: make test
