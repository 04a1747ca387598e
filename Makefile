# `make demo` and `make test` set up all that they need. With VENV=<path>, that environment is used
# as it is, and nothing is installed.
VENV ?= .venv
PYTHON ?= python3

SYSTEM := $(shell uname)
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/backend
# Test processes share the cores.
# `worksteal` keeps neighbouring tests in one process, which then exports their model only once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal
FORMATTED = $(shell find runtime text simulator metal tests benchmarks -type f \
	\( -name '*.cpp' -o -name '*.c' -o -name '*.h' -o -name '*.metal' \) 2>/dev/null)
SANITIZED ?= tests/apple/test_selftest.py tests/compiler tests/int8 tests/operators \
	-m "not slow or variants"

HAS_SWIFT := $(and $(filter Linux,$(SYSTEM)),$(shell command -v swift))

ifeq ($(VENV),.venv)
SETUP := .venv/.ready
WRITERS := .venv/.writers
endif

# g++ brings the C++ library and the linker. clang-19 is for the tests that need sanitizers, and the
# rest of LLVM for `make apple`. espeak-ng speaks to Whisper in a slow test.
DEBIAN_PACKAGES := g++ python3-venv flatbuffers-compiler libflatbuffers-dev libxxhash-dev zlib1g-dev \
	libseccomp-dev libboost-context-dev clang-19 libclang-rt-19-dev lld-19 llvm-19 espeak-ng
HOMEBREW_PACKAGES := flatbuffers xxhash espeak-ng
INSTALL := $(BIN)/uv pip install --compile-bytecode --python $(BIN)/python -r pyproject.toml \
	--extra transformers --extra dev --extra bench
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: build apple check-apple demo test test-all test-swift swift-if-present test-sanitized \
	operator-suite lint bench bench-smoke inspect clean

build: $(SETUP)
	@$(BIN)/cmake -DPython_EXECUTABLE=$(BIN)/python -P cmake/BuildInPlace.cmake

# On a Mac this is what an app links. On Linux it shows that the same presets compile and link.
apple: build
	for preset in macos ios ios-simulator; do \
		$(BIN)/cmake --preset $$preset --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python \
			-DANODIZE_OUT_VARIANTS=$(CURDIR)/build/native/generated/out_variants.inc && \
		$(BIN)/cmake --build --preset $$preset -- --quiet || exit; \
	done
ifeq ($(SYSTEM),Darwin)
	swift/make_xcframework.sh
endif

# Apart from `apple`, since another compiler's sizes are no reason to go without the libraries.
check-apple: apple
	$(BIN)/python .ci/check_dylib.py build/apple/macos/lib

demo: build
	$(BIN)/anodize export HuggingFaceTB/SmolLM2-135M-Instruct -o build/smollm2.pte --bits 4
	$(BIN)/anodize generate build/smollm2.pte "What is the capital of France?"

test: lint check-apple swift-if-present
	$(PYTEST) -m "not slow"

test-all: $(WRITERS) lint check-apple swift-if-present
	$(PYTEST)
ifneq ($(SYSTEM),Darwin)
	$(MAKE) test-sanitized
endif

# On a Mac, the package needs the ExecuTorch of an app, so the workflow builds the examples instead.
test-swift: build
ifeq ($(SYSTEM),Darwin)
	$(error The Swift tests run against the simulator, on Linux)
endif
	swift format lint --strict --recursive swift examples
	$(BIN)/python -m tests.apple.swift_tests

swift-if-present: $(if $(HAS_SWIFT),test-swift)
	@$(if $(HAS_SWIFT),,echo "The Swift tests did not run: they need Linux with swift installed.")

# Every test that runs our kernels, with the simulator's ASan and UBSan and exact binding bounds.
test-sanitized: build
	ANODIZE_SIMULATOR_SANITIZE=on $(PYTEST) -p tests.apple.exact_bounds $(SANITIZED)

operator-suite: build
	$(PYTEST) -p tests.operators.executorch_suite -q --disable-warnings

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format --dry-run --Werror ...
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)
ifneq ($(SYSTEM),Darwin)
	$(BIN)/python .ci/lint_msl.py
endif

bench: build
	$(BIN)/python -m benchmarks

bench-smoke: build
	$(BIN)/python -m benchmarks --smoke

# Compiles the kernels to an M1's instruction set, with Mesa. It needs Debian.
inspect: build
	$(BIN)/python -m benchmarks.inspection

clean:
	rm -rf build swift/*.xcframework backend/anodize/_native backend/anodize/payload/schema.py

# A path file stands in for an editable install, whose import hook would override PYTHONPATH, so
# that git worktrees can share one environment.
.venv/.ready: pyproject.toml Makefile
ifeq ($(SYSTEM),Darwin)
	brew install $(HOMEBREW_PACKAGES)
else
	dpkg -s $(DEBIAN_PACKAGES) >/dev/null 2>&1 || { $(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y $(DEBIAN_PACKAGES); }
endif
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/pip install uv
	$(INSTALL)
	cd .venv/lib/python3*/site-packages && echo $(CURDIR)/backend > anodize_dev.pth
	printf '#!$(BIN)/python\nimport sys\nfrom anodize_command import main\nsys.exit(main())\n' \
		> $(BIN)/anodize
	chmod +x $(BIN)/anodize
	touch $@

# Other projects' quantizers, which only the slow tests need.
.venv/.writers: .venv/.ready
	$(INSTALL) --extra writers
	touch $@
