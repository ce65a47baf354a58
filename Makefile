PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
# Idle BLAS and OpenMP threads sleep at once: spinning would take a core from the other worker.
PYTEST := OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo docs test test-bounds test-avx2 test-install benchmark

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/inlier fit examples/benign.csv -o build/benign.inlier
	$(BIN)/inlier predict build/benign.inlier examples/new.csv -o build/verdicts.csv
	head -n 6 build/verdicts.csv
	$(BIN)/inlier fit examples/pump.csv --time time -o build/pump.inlier
	$(BIN)/inlier watch build/pump.inlier examples/pump_later.csv --no-follow --alarms-only --explain
	$(BIN)/inlier evaluate examples/biopsies.csv --label diagnosis --normal benign --report build/report.html

test: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/inlier compile
	$(PYTEST)

# The manual as a site, in build/docs. Any warning is an error.
docs: $(VENV)/.installed-test
	rm -rf docs/reference/generated
	$(BIN)/sphinx-build -q -W --keep-going -j 2 docs build/docs

# Compiled code with every index checked.
test-bounds: $(VENV)/.installed-test
	NUMBA_BOUNDSCHECK=1 $(PYTEST)

test-avx2: $(VENV)/.installed-test
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2,+popcnt,+f16c,-avx512f \
	$(PYTEST)

# A built wheel and the committed source each run the main job outside the checkout, on the newest libraries.
test-install:
	set -e; here=$$PWD; scratch=$$(mktemp -d); trap 'rm -rf $$scratch' EXIT; cd $$scratch; \
	$(PYTHON) -m venv env; env/bin/pip wheel -q --no-deps $$here; \
	for source in inlier-*.whl git+file://$$here; do \
		env/bin/pip install -q $$source; \
		env/bin/inlier fit $$here/examples/benign.csv -o model.inlier; \
		env/bin/inlier predict model.inlier $$here/examples/new.csv -o verdicts.csv; \
		env/bin/inlier scan $$here/examples/benign.csv --top 3 --report scan.html; \
		env/bin/pip uninstall -q -y inlier; \
	done

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install -q uv
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) -e '.[$*]'
	touch $@
