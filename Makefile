# Each target makes the environment that it needs, so any of them works on a fresh clone.

PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard src/fedcontract/*/*.proto)
PROTOC := .venv-proto/bin/python -m grpc_tools.protoc --proto_path=src
# Without Node.js, the test of the JavaScript client is skipped.
NODE_MODULES := $(if $(shell command -v npm),examples/javascript/node_modules)
MAKEFLAGS += --no-print-directory

.PHONY: demo install test conformance-ray docs lint proto proto-check

demo: .venv/has-project
	@$(BIN)/fedcontract demo

# After this, no other target needs a network.
install: .venv/has-test .venv/has-docs .venv/has-lint .venv-proto/has-protoc $(NODE_MODULES)

# The tests start many processes, and each would compile the source anew if it may not cache it.
test: .venv/has-test $(NODE_MODULES)
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2

# The whole corpus takes too long on Ray to be among the tests.
conformance-ray: .venv/has-project
	$(BIN)/python tests/conformance/corpus/run.py --library fedcontract \
	  --setup "tff.framework.set_default_executor(tff.backends.ray.RayFederatedExecutor())"

docs: .venv/has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

# mypy reads the types of PyTorch, which comes with the tests.
lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv-proto/has-protoc
	$(PROTOC) --python_out=src --pyi_out=src $(PROTOS)

proto-check: .venv-proto/has-protoc
	rm -rf build/proto && mkdir -p build/proto
	$(PROTOC) --python_out=build/proto --pyi_out=build/proto $(PROTOS)
	@for name in $(PROTOS:src/%.proto=%_pb2.py) $(PROTOS:src/%.proto=%_pb2.pyi); do \
	  cmp src/$$name build/proto/$$name || { echo "src/$$name is stale: run make proto"; exit 1; }; \
	done

.venv/has-project: pyproject.toml | .venv/has-pip
	$(BIN)/pip install --quiet --editable ".[all]"
	@touch $@

.venv/has-test .venv/has-docs .venv/has-lint: .venv/has-%: .venv/has-project
	$(BIN)/pip install --quiet --group $*
	@touch $@

# Apart from .venv, because this compiler holds protobuf back to the oldest supported release.
.venv-proto/has-protoc: pyproject.toml | .venv-proto/has-pip
	.venv-proto/bin/pip install --quiet --group proto
	@touch $@

examples/javascript/node_modules: examples/javascript/package.json
	cd $(@D) && npm install --silent --ignore-scripts
	@touch $@

# Dependency groups need pip 25.1.
.venv/has-pip .venv-proto/has-pip:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	@touch $@
