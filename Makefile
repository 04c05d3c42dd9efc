# Each target installs what it needs first; see scripts/setup.sh.

export PATH := $(HOME)/.cargo/bin:$(PATH)
TARGET := $(or $(CARGO_TARGET_DIR),target)
TENSORLANE := $(TARGET)/release/tensorlane
TESTS := cargo test --workspace --locked
PYTHON_SOURCE := benches examples scripts bindings/python/tensorlane bindings/python/_tensorlane_torch.py

.PHONY: build install header wheel demo lint check test test-full test-install test-verbs test-ofi test-ray test-pytorch ray-venv training-venv soak valgrind fuzz bench bench-host bench-network bench-rdma bench-ofi bench-soft-roce bench-scale \
	bench-collectives bench-calls bench-sessions bench-eager bench-probes bench-python bench-pytorch bench-schedules bench-links bench-weights bench-page gpu-bundle

build:
	@scripts/setup.sh build
	cargo build --release --locked

# The command, and the libraries for C, C++ and Fortran; see docs/c.md. DESTDIR is honoured too.
PREFIX ?= /usr/local
install: export INSTALL_PREFIX := $(value PREFIX)
install: build
	scripts/install.sh $(TARGET)/release "$$INSTALL_PREFIX"

wheel:
	@scripts/setup.sh wheel
	scripts/wheel.sh $(TARGET)/wheels --release

# A first look should not wait for the whole optimiser; see the profile in Cargo.toml.
demo:
	@scripts/setup.sh build
	cargo build --profile demo --locked --package tensorlane-cli
	@printf '\nTen hand-written digits, read by a model whose layers are in two processes:\n\n'
	$(TARGET)/demo/tensorlane run examples/digits/model.pb --feed pixels=examples/digits/pixels.npy \
		--fetch digit --fetch probabilities --steps 1000
	@printf '\nHalf a round trip between two processes:\n\n'
	$(TARGET)/demo/tensorlane bench latency --sizes 8,4KiB,64KiB,1MiB

# Generates the C header again from its source. A test fails while it is out of date.
header:
	@scripts/setup.sh build
	WRITE_HEADER=1 cargo test --workspace --locked --test header

lint:
	@scripts/setup.sh lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --lib --package tensorlane --locked -- -D warnings
	cargo clippy --lib --package tensorlane --no-default-features --locked -- -D warnings
	! cargo tree --package tensorlane --locked --prefix none | grep -E '^(tokio|tonic|h2) '
	! cargo tree --package tensorlane --no-default-features --edges no-dev --locked --prefix none | \
		grep -E '^(prost|protox|gemm|tensorlane-kernels)'
	scripts/lint/floors.py
	scripts/lint/circles.py
	python3 -m unittest discover --quiet benches
	target/venv/bin/ruff check .
	target/venv/bin/ruff format --check .
	target/venv/bin/mypy --strict --ignore-missing-imports $(PYTHON_SOURCE)
	shellcheck .ci/run scripts/*.sh tests/verbs/*.sh examples/*/*.sbatch

check: lint
	scripts/check.sh

test: lint
	@scripts/setup.sh test
	scripts/test.sh

# Installing; the API's docs; many more simulator seeds; all but the unit tests twice more in an optimised build, to find
# races; a server's memory over many steps and sessions; the kernels against TensorFlow on a new seed; and
# the GPU's under CUDA 13's compiler, and from the bundle.
test-full: test test-install test-verbs test-ofi test-ray test-pytorch
	RUSTDOCFLAGS="-D warnings" cargo doc --package tensorlane --no-deps --all-features --locked
	SIMULATOR_SEEDS=10000 $(TESTS) --lib simulator
	SCHEDULES_RANKS=200 SCHEDULES_STEP=1 $(TESTS) --lib every_schedule
	for round in 1 2; do COLLECTIVE_ROUNDS=$$((round * round)) scripts/test.sh --release || exit 1; done
	scripts/isolated.sh target/tensorflow/bin/python tests/tensorflow/run.py $(TENSORLANE) --slow
	scripts/isolated.sh target/tensorflow/bin/python scripts/tensorflow/record_ops.py \
		--seed $$(date +%s | tee /dev/stderr) --out $(TARGET)/op-cases
	OP_CASES=$(abspath $(TARGET)/op-cases) $(TESTS) --test ops
	scripts/setup.sh nvrtc 13
	NVRTC_VERSION=13 $(TESTS) --test job under_nvrtc
	scripts/setup.sh wheel
	scripts/gpu-bundle.sh --rehearse

# rdma-core's own tests on the software device and on the kernel's rxe, and stock programs between the two.
test-verbs: build
	@scripts/setup.sh test
	@scripts/setup.sh pyverbs
	scripts/isolated.sh tests/verbs/compare_pyverbs.py $(TENSORLANE)
	$(TESTS) --test command --no-run
	scripts/isolated.sh $(TESTS) --offline --test command against_the_kernel

# The ofi transport on libfabric's tcp provider in two versions, on a stand-in for cxi and efa, and on its verbs provider.
test-ofi:
	@scripts/setup.sh test
	@scripts/setup.sh libfabric
	scripts/test.sh ofi

# The tensor transport for Ray, between real actors.
test-ray: ray-venv
	cd target/ray && ../../scripts/isolated.sh bin/python -m pytest -p no:cacheprovider ../../tests/ray

ray-venv: wheel
	@scripts/setup.sh ray
	target/ray/bin/python -m pip install --quiet --no-index --force-reinstall $(TARGET)/wheels/*.whl

# PyTorch's own tests beside Gloo, and Hugging Face's trainers. Then those and ours on the newest PyTorch.
test-pytorch: training-venv
	scripts/isolated.sh target/training/bin/python tests/pytorch/own_suite.py
	scripts/isolated.sh target/training/bin/python tests/pytorch/own_suite.py --told mpi all_to_all
	cd target/training && ../../scripts/isolated.sh bin/python -m pytest -p no:cacheprovider ../../tests/pytorch
	@scripts/setup.sh pytorch-newest
	target/pytorch-newest/bin/python -m pip install --quiet --no-index --force-reinstall $(TARGET)/wheels/*.whl
	scripts/isolated.sh target/pytorch-newest/bin/python tests/pytorch/own_suite.py
	cd target/pytorch-newest && ../../scripts/isolated.sh bin/python -m pytest -p no:cacheprovider ../../tests/python/test_torch.py

training-venv: wheel
	@scripts/setup.sh training
	target/training/bin/python -m pip install --quiet --no-index --force-reinstall $(TARGET)/wheels/*.whl

test-install:
	@scripts/setup.sh build
	scripts/check-install.sh

SOAK_SECONDS ?= 600
SOAK_FAULTS ?= 200
SOAK_NETWORK_FAULTS ?= 500
SOAK_ATTACHES ?= 1000
SOAK_SEED ?= $(shell date +%s)
soak:
	@scripts/setup.sh test
	$(TESTS) --test job --no-run
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_FAULTS=$(SOAK_FAULTS) SOAK_NETWORK_FAULTS=$(SOAK_NETWORK_FAULTS) SOAK_SEED=$(SOAK_SEED) \
		SOAK_ATTACHES=$(SOAK_ATTACHES) scripts/isolated.sh $(TESTS) --offline --test job -- soak:: --nocapture

VALGRIND := valgrind --quiet --error-exitcode=1 --fair-sched=yes --leak-check=full \
	--show-leak-kinds=definite --errors-for-leak-kinds=definite
valgrind:
	@scripts/setup.sh bench
	$(TESTS) --test conformance --config "target.'cfg(all())'.runner='$(CURDIR)/scripts/isolated.sh $(VALGRIND)'" \
		-- --skip verbs::
	$(TESTS) --test job --config "target.'cfg(all())'.runner='$(CURDIR)/scripts/isolated.sh $(VALGRIND) --trace-children=yes'" \
		-- slices:: callbacks::

gpu-bundle:
	@scripts/setup.sh wheel
	scripts/gpu-bundle.sh

FUZZ_SECONDS ?= 60
fuzz:
	@scripts/setup.sh build
	scripts/fuzz.sh $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# One after another, whatever -j says, since each needs the machine to itself.
bench:
	rm -rf $(TARGET)/bench
	for part in host collectives network calls sessions eager probes python pytorch rdma ofi soft-roce scale links weights page; do \
		$(MAKE) bench-$$part || exit 1; done

bench-page:
	@scripts/setup.sh plots
	target/plots/bin/python benches/page.py

# These times are simulated, so the machine need not be idle. It takes most of an hour on two cores.
bench-schedules:
	@scripts/setup.sh build
	@scripts/setup.sh plots
	SCHEDULES_RANKS=4096 SCHEDULES_OUT=$(abspath $(TARGET)/schedules.csv) \
		cargo test --package tensorlane-collective --release --locked --lib every_schedule
	target/plots/bin/python benches/schedules.py $(TARGET)/schedules.csv

# Flags for the scripts in benches go in BENCH_FLAGS.
bench-host: PART := --layouts shm-2 --only latency,bandwidth,get,step
bench-collectives: PART := --only allreduce,broadcast,allgather,reducescatter,alltoall
bench-network: PART := --layouts tcp-2 --only latency,mixed,bandwidth
bench-host bench-collectives bench-network: build
	@scripts/setup.sh bench
	@scripts/setup.sh mpi
	python3 -m unittest discover --quiet benches
	scripts/isolated.sh python3 benches/compare.py $(PART) $(BENCH_FLAGS)

bench-calls: build
	@scripts/setup.sh bench
	@scripts/setup.sh mpi
	cargo build --release --locked --example calls
	scripts/install.sh $(TARGET)/release $(TARGET)/bench-prefix
	scripts/isolated.sh python3 benches/calls.py $(BENCH_FLAGS)

bench-sessions: build
	@scripts/setup.sh bench
	@scripts/setup.sh tensorflow
	scripts/isolated.sh target/tensorflow/bin/python benches/sessions.py $(BENCH_FLAGS)
	scripts/isolated.sh target/tensorflow/bin/python benches/basic_pitch.py

bench-eager: build
	@scripts/setup.sh bench
	@scripts/setup.sh tensorflow
	scripts/isolated.sh target/tensorflow/bin/python benches/eager.py $(BENCH_FLAGS)

bench-probes:
	@scripts/setup.sh bench
	BUILD_WITHOUT_PROBES=1 cargo build --release --locked
	cp $(TENSORLANE) $(TENSORLANE)-without-probes
	cargo build --release --locked
	python3 benches/probes.py $(TENSORLANE)-without-probes

bench-python: wheel
	@scripts/setup.sh bench
	@scripts/setup.sh mpi
	@scripts/setup.sh python-peers
	target/python-peers/bin/python -m pip install --quiet --no-index --force-reinstall $(TARGET)/wheels/*.whl
	scripts/isolated.sh target/python-peers/bin/python benches/python.py $(BENCH_FLAGS)
	scripts/isolated.sh target/python-peers/bin/python benches/farm.py

bench-pytorch: training-venv
	@scripts/setup.sh bench
	scripts/isolated.sh target/training/bin/python benches/pytorch.py $(BENCH_FLAGS)

bench-rdma: build
	@scripts/setup.sh bench
	python3 benches/rdma.py $(BENCH_FLAGS)
	scripts/isolated.sh python3 benches/instructions.py

bench-ofi: build
	@scripts/setup.sh bench
	@scripts/setup.sh libfabric
	scripts/isolated.sh python3 benches/ofi.py $(BENCH_FLAGS)

bench-soft-roce: build
	@scripts/setup.sh bench
	scripts/isolated.sh python3 benches/soft_roce.py $(BENCH_FLAGS)

bench-links: build
	@scripts/setup.sh bench
	scripts/isolated.sh python3 benches/links.py $(BENCH_FLAGS)

bench-weights: ray-venv
	@scripts/setup.sh bench
	scripts/isolated.sh target/ray/bin/python benches/weight_syncs.py $(BENCH_FLAGS)

bench-scale: build
	@scripts/setup.sh bench
	cargo build --release --locked --example scale
	scripts/isolated.sh python3 benches/scale.py $(BENCH_FLAGS)
