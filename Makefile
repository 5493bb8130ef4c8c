# Every target sets up what it needs in .venv. None needs root.

PYTHON ?= python3
PYTEST_FLAGS ?=
BIN := .venv/bin
export PIP_DISABLE_PIP_VERSION_CHECK := 1
BUILD_INPUTS := pyproject.toml setup.py $(wildcard delegate_shim/*.*) \
	$(shell find pydelegate -name '*.[ch]' -o -name build.py)

.PHONY: all demo test test-install test-kernel lint docs bench figures interop captures clean

all: .venv/built

demo: .venv/built
	@$(BIN)/pydelegate classify -i images/grace_hopper.jpg -m models/mobilenet_v1_1.0_224_quant.tflite \
		-l models/labels_mobilenet_quant_v1_224.txt

test: .venv/tools
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 $(PYTEST_FLAGS)

# Builds the package and installs it into new environments, which takes minutes.
test-install: .venv/tools
	$(BIN)/pytest -m install tests/test_install.py $(PYTEST_FLAGS)

# Boots an arm64 Linux with the real rocket driver in QEMU. Needs apt, and keeps its downloads in build/kernel.
test-kernel: .venv/tools
	$(BIN)/python -m interop.real_kernel $(SCENARIOS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/built
	$(BIN)/python -m pydelegate.compiler.page docs
	$(BIN)/python -m pydelegate.npu.hazards.page docs/internals/hazards.md

bench: .venv/tools
	$(BIN)/python -m benchmarks

# The same, and writes its tables into docs/.
figures: .venv/tools
	$(BIN)/python -m benchmarks --write

# Other people's programs, unpacked into build/. Needs apt, qemu-user, micromamba and ../shared.
interop: .venv/tools
	$(BIN)/python -m interop.c_host
	$(BIN)/python -m interop.teflon
	$(BIN)/python -m interop.kernel_header
	$(BIN)/python -m interop.arm64
	$(BIN)/python -m interop.yolo
	$(BIN)/python -m interop.onnx_recipe

# Records Mesa's streams for tests/captures again.
captures: .venv/tools
	$(BIN)/python -m interop.teflon --record

clean:
	rm -rf .venv .venv-* build dist *.egg-info
	find pydelegate -name '*.so*' -delete

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/built: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing pydelegate into .venv and compiling its C parts" >&2
	@$(BIN)/pip install --quiet --editable . >&2
	@touch $@

.venv/tools: .venv/built
	$(BIN)/pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/pip install --quiet --group test --group lint
	@touch $@
