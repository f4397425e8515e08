HOST := $(shell rustc -vV | sed -n 's/^host: //p')
# Naming the target keeps crt-static away from build scripts and macros, which cannot link that way.
CARGO := CARGO_BUILD_TARGET=$(HOST) RUSTFLAGS='-C target-feature=+crt-static' \
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/packaging/rustc-wrapper cargo
TOOL := tests/bin/tool
SCRIPTS := .ci/run agent/fleet/src/*/*.sh cloud-init/*.sh \
	packaging/build packaging/chart packaging/common.sh packaging/compile packaging/embed packaging/image \
	packaging/macos/build packaging/macos/cc packaging/repositories packaging/rustc-wrapper \
	packaging/scripts/* tests/bin/demo tests/bin/lab tests/bin/previous-release tests/bin/setup tests/bin/tool \
	tests/fuzz/run tests/lab/nvidia/modprobe tests/lab/nvidia/nvidia-ctk vm-tests/inside/*.sh

ARCH := $(if $(findstring aarch64,$(HOST)),arm64,amd64)
# What `make dist` builds for.
ARCHES ?= amd64 arm64
# Picks tests by name.
ONLY ?=
# A folder of tests/scenarios, to run only that one. `make test-full` also takes the OTHER_PARTS.
PART ?= $(filter cyclonus,$(ONLY))
FOLDERS := $(notdir $(patsubst %/__init__.py,%,$(wildcard tests/scenarios/*/__init__.py)))
CYCLONUS_PARTS := cyclonus-ingress cyclonus-egress cyclonus-changing-pods
VM_PARTS := vm-debian-12 vm-debian-13
OTHER_PARTS := harness vm $(VM_PARTS) $(CYCLONUS_PARTS)
ifneq ($(filter-out $(FOLDERS) $(OTHER_PARTS),$(PART)),)
$(error PART=$(PART) is none of these: $(sort $(FOLDERS) $(OTHER_PARTS)))
endif
# How many labs run scenarios side by side. Scenarios wait often, so four keep two cores busy.
JOBS ?= 4
# How long the soak runs, and how long each parser is fuzzed.
soak: MINUTES ?= 60
fuzz: MINUTES ?= 10
# tests/conftest.py says which tests stay in one lab.
PYTEST := PREVIOUS_BIN=$${PREVIOUS_BIN:-$$(tests/bin/previous-release)} \
	NODEGRAFT_BIN=$(CURDIR)/target/lab/nodegraft $(TOOL) pytest -n $(JOBS) \
	--dist loadgroup --durations=25 $(if $(ONLY),-k '$(ONLY)')
# pytest exits with 5 when ONLY matches none of its tests.
UNLESS_NONE := $(if $(ONLY),|| [ $$? = 5 ])

.PHONY: demo test test-full test-harness test-vm unit fuzz soak bench release dist macos lint binary setup

demo: binary
	NODEGRAFT_BIN=$(CURDIR)/target/lab/nodegraft tests/bin/demo

test: unit
	$(PYTEST) tests/scenarios/$(PART) -m 'not full' $(UNLESS_NONE)

ifneq ($(filter harness vm,$(PART)),)
test-full: test-$(PART)
else ifneq ($(filter $(VM_PARTS),$(PART)),)
test-full:
	$(MAKE) test-vm PART= ONLY='$(PART:vm-%=%)$(if $(ONLY), and ($(ONLY)))'
else ifneq ($(filter $(CYCLONUS_PARTS),$(PART)),)
test-full: binary
	$(PYTEST) 'tests/scenarios/cyclonus/test_cyclonus.py::test_cyclonus_passes_every_case[$(PART:cyclonus-%=%)]'
else
# Only the scenarios in release/ need the release builds.
test-full: unit $(if $(filter-out release,$(PART)),,dist)
	tests/bin/setup --full
	$(PYTEST) tests/scenarios/$(PART) $(UNLESS_NONE)
	$(if $(PART),,$(MAKE) test-harness test-vm)
endif

test-harness: binary
	$(PYTEST) tests/selftest $(UNLESS_NONE)

test-vm: binary
	tests/bin/setup --full
	NODEGRAFT_BIN=$(CURDIR)/target/lab/nodegraft $(TOOL) pytest vm-tests $(if $(ONLY),-k '$(ONLY)') \
		$(UNLESS_NONE)

unit: binary
	$(CARGO) test --locked --workspace --tests -- $(ONLY)

fuzz:
	tests/fuzz/run $$(($(MINUTES) * 60)) $(ONLY)

soak: binary
	tests/bin/setup --full
	NODEGRAFT_BIN=$(CURDIR)/target/lab/nodegraft $(TOOL) --root python -m soak $(MINUTES) $(SEED)

bench: release
	tests/bin/setup --bench
	$(CARGO) build --locked --release --package nodegraft-bench-cipher
	NODEGRAFT_BIN=$(CURDIR)/dist/nodegraft $(TOOL) --root python -m bench $(ONLY)

release: setup
	program=$$(packaging/compile $(ARCH)) && install -D $$program dist/nodegraft

dist: release
	for arch in $(ARCHES); do \
		program=$$(packaging/compile $$arch) && NATIVE=dist/nodegraft packaging/build $$program dist || exit; \
	done
	NATIVE=dist/nodegraft packaging/image dist $(ARCHES:%=dist/nodegraft-linux-%)
	$(TOOL) packaging/chart dist dist/nodegraft

macos:
	packaging/macos/build

lint: setup
	cargo fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- --deny warnings
	$(TOOL) cargo-deny --locked check licenses bans sources
	shellcheck $(SCRIPTS)
	$(TOOL) actionlint
	$(TOOL) helm lint --quiet --strict packaging/helm --namespace nodegraft-system --kube-version 1.30.0 \
		--set image.repository=example.com/nodegraft,podDisruptionBudget.enabled=true,metrics.podMonitor.enabled=true
	$(TOOL) tofu fmt -check -diff -recursive packaging/terraform
	$(TOOL) ruff format --check tests vm-tests
	$(TOOL) ruff check tests vm-tests
	$(TOOL) mypy --config-file tests/pyproject.toml tests
	cd vm-tests && ../$(TOOL) mypy --config-file pyproject.toml .

# The binary that the lab puts on its machines. Naming a test gives the dependencies the features
# that they have under `cargo test`, so they are compiled once for both.
binary: setup
	$(CARGO) build --locked --workspace --bins --test cli
	packaging/embed target/$(HOST)/debug target/lab/nodegraft

setup:
	@tests/bin/setup
