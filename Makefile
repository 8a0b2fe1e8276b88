# Every target sets up what it needs under .venv/.
PYTHON ?= python3
# Most of a slow test is spent waiting out the allocator, so workers outnumber cores.
WORKERS ?= 10

UV := .venv/uv/bin/uv
KERAS3 := .venv/keras3/bin
KERAS2 := .venv/keras2/bin
# The TensorFlow versions between those two, each with a Keras 3 of its day. The oldest is first.
VERSIONS ?= 2.16 2.17 2.18 2.19 2.20 2.21

.PHONY: demo test test-quick test-sweeps test-tf-keras test-versions test-horovod test-extras \
	lint bench clean

demo: .venv/keras3/ready
	$(KERAS3)/python examples/keras/digits.py

test: .venv/keras3/ready .venv/keras2/ready
	$(KERAS3)/pytest -q -n $(WORKERS) --dist worksteal --max-worker-restart 0
	$(KERAS2)/pytest -q -n $(WORKERS) --dist worksteal --max-worker-restart 0
	$(MAKE) --jobs 2 --output-sync test-tf-keras test-versions VERSIONS=$(firstword $(VERSIONS))

test-tf-keras: .venv/keras3/ready
	TF_USE_LEGACY_KERAS=1 $(KERAS3)/pytest -q -n 4 -m "smoke and not any_version"

test-quick: .venv/keras3/ready
	$(KERAS3)/pytest -q -n 2 -m "not slow"

test-versions: $(VERSIONS:%=.venv/tf%/ready)
	for version in $(VERSIONS); do .venv/tf$$version/bin/pytest -q -n 4 -m smoke || exit; done

test-sweeps: .venv/keras3/ready .venv/keras2/ready
	$(KERAS3)/pytest -q -n 4 --sweep
	$(KERAS2)/pytest -q -n $(WORKERS) --dist worksteal --sweep

lint: .venv/keras3/ready
	$(KERAS3)/ruff check .
	$(KERAS3)/ruff format --check .
	$(KERAS3)/mypy
	$(KERAS3)/lint-imports

bench: .venv/keras3/ready .venv/keras2/ready
	$(KERAS3)/python -m benchmarks.speed
	$(KERAS3)/python -m benchmarks.calls
	$(KERAS3)/python -m benchmarks.everything
	$(KERAS3)/python -m benchmarks.capped
	$(KERAS3)/python -m benchmarks.memory_growth
	$(KERAS3)/python -m benchmarks.estimates
	$(KERAS3)/python -m benchmarks.offload
	$(KERAS3)/python -m benchmarks.large_weights
	$(KERAS3)/python -m benchmarks.large_activations
	$(KERAS3)/python -m benchmarks.tiling
	$(KERAS2)/python -m benchmarks.language_model
	$(KERAS3)/python -m benchmarks.recompute
	$(KERAS3)/python -m benchmarks.long_sequences
	$(KERAS3)/python -m benchmarks.two_pass
	$(KERAS3)/python -m benchmarks.backups

# KerasHub and JAX, which have an environment of their own.
test-extras: .venv/extras/ready
	.venv/extras/bin/pytest -q -n 2 tests/integrations/keras/test_generation.py \
		tests/integrations/keras/test_backends.py

# Horovod is built from source, against the TensorFlow beside it. That needs CMake and C++.
test-horovod: .venv/horovod/ready
	HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_GLOO=1 $(UV) pip install --quiet \
		--python .venv/horovod --no-build-isolation horovod==0.28.1
	.venv/horovod/bin/pytest -q tests/execution/replicas/test_horovod.py

clean:
	rm -rf .venv

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

# TensorFlow 2.15 needs Python 3.11 or older; uv finds one, or fetches it.
.venv/%/ready: pyproject.toml $(wildcard requirements/*.txt) | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.11 $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) \
		--excludes requirements/excludes.txt --requirement requirements/$*.txt --editable .
	touch $@
