PYTHON ?= python3
VENV ?= .venv
TARGET ?= opencl
# Where the benchmarks keep ONNX files. benchmarks/published.py says which to put there.
MODELS ?= $(HOME)/.cache/roulade-benchmarks
BIN := $(VENV)/bin

# Tests that take much of the time and seldom fail alone. CI runs them too.
SLOW := $(addprefix tests/,test_docs.py test_torch_compile.py test_random_graphs.py \
	test_random_windows.py test_sparse_schedules.py gpu/test_cuda.py scheduler/test_tuning_rpc.py \
	onnx_frontend/test_onnx_nodes.py torch_frontend/test_opinfo.py)

.PHONY: demo test slow systems lint attention loops streams onnx opinfo gpu real package bench docs soak

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist worksteal $(addprefix --ignore=,$(SLOW))

slow: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist worksteal $(SLOW)

# Libraries for other systems and static ones, under wine, QEMU, node and a browser.
systems: $(VENV)/installed $(if $(shell command -v npm),node_modules/installed)
	$(BIN)/pytest -q -n 2 --dist worksteal tests/systems

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# More forms and schedules of attention than `make test` has time for.
attention: $(VENV)/installed
	THOROUGH=1 $(BIN)/pytest -q tests/test_attention.py

# More random Python loops than `make test` has time for.
loops: $(VENV)/installed
	SEEDS=50 $(BIN)/pytest -q tests/torch_frontend/test_random_python_loops.py

# More random models and more layers as streams, and the denoiser from C.
streams: $(VENV)/installed
	SEEDS=50 $(BIN)/pytest -q tests/streaming

# ONNX's own node tests.
onnx: $(VENV)/installed
	$(BIN)/python tests/onnx_frontend/node_suite.py

# PyTorch's OpInfo database. ARGS="--shard 0/2 --log FILE" takes half, and goes on where it stopped.
opinfo: $(VENV)/installed
	$(BIN)/python tests/torch_frontend/opinfo_suite.py $(ARGS)

# The tests of schedules, executors and models, on TARGET in place of the CPU.
gpu: $(VENV)/installed
	EXAMPLES=8 $(BIN)/pytest -q tests/gpu
	$(BIN)/pytest -q --target $(TARGET) tests/test_schedules.py \
		-k 'not (million_trips or int4 or first_pattern or prefetches)' \
		tests/test_executors.py tests/test_random_graphs.py tests/test_weights.py \
		tests/test_long_sums.py tests/test_random_scans.py tests/torch_frontend/test_torch_recurrent.py

# Calls in new processes, on a busy machine and on poisoned memory, must give the same bits.
soak: $(VENV)/installed
	SOAK_ROUNDS=1000 $(BIN)/pytest -q tests/deployment/test_soak.py

# Published models, which are downloaded.
real: $(VENV)/installed
	$(BIN)/pip install -q -e '.[real]'
	$(BIN)/pip install -q --no-deps ncps pytorch-crf snntorch torchaudio torchdiffeq
	$(BIN)/pytest -q tests/real

# Installs both distributions from wheels and from a git URL, and uses them outside the checkout.
package: $(VENV)/installed
	$(BIN)/python tests/installed.py

# All of docs/performance.md's comparisons, one after another. `make bench-NAME ARGS=...` runs one
# script of benchmarks/, and `make bench ARGS=...` is `make bench-speed`.
BENCHMARKS := speed operators tensor_expressions scans small_loops release published scheduler \
	streams calling generation quantized tail levels threads webassembly
bench: $(addprefix bench-,$(if $(ARGS),speed,$(BENCHMARKS)))
.NOTPARALLEL:

bench-%: $(VENV)/installed-bench
	$(BIN)/python benchmarks/$*.py $(OWN) $(ARGS)

bench-scans bench-small_loops bench-release: $(VENV)/release
bench-scans bench-small_loops bench-release: OWN = $(VENV)/release
bench-webassembly: node_modules/installed
bench-published bench-quantized bench-webassembly: OWN = --folder $(MODELS)
bench-scheduler: OWN = $(wildcard $(MODELS)/gtcrn_simple.onnx) mobilenet-v2 resnet-50
bench-calling: OWN = $(wildcard $(MODELS)/dtln[12].onnx)

node_modules/installed: package.json
	npm install --silent --no-package-lock --ignore-scripts
	touch $@

$(VENV)/release:
	mkdir -p $@ && git archive a2040fa roulade | tar -x -C $@

# Without its dependencies, OpenVINO leaves its telemetry package out.
$(VENV)/installed-bench: $(VENV)/installed
	$(BIN)/pip install -q -e '.[bench]'
	$(BIN)/pip install -q --no-deps openvino
	touch $@

docs: $(VENV)/installed
	$(BIN)/python docs/operators.py > docs/operators.md

# torch goes first and alone, so that no other package chooses its version.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[torch,onnx,cross,dev]'
	touch $@
