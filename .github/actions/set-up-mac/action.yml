name: Set up a Mac
description: Installs what the Makefile needs, and builds the checkout against real Metal.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - run: make build
      shell: bash
