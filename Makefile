PREFIX ?= /usr/local
CARGO ?= cargo
BINARY := $(or $(CARGO_TARGET_DIR),target)/release/holdfast
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: build deps run run-vm test-assets test bench lint install deb image
.NOTPARALLEL:

build:
	$(CARGO) build --release --locked

deps:
	@scripts/deps

run: deps build
	@$(SUDO) scripts/demo $(BINARY) $(or $(HOLDFAST_ASSETS),target/assets)/busybox/busybox

run-vm:
	@scripts/deps vm
	@scripts/build-test-vm
	@$(MAKE) --no-print-directory build
	@scripts/vm.py $(BINARY)

test-assets:
	@scripts/deps vm test
	@scripts/build-test-image
	@scripts/build-test-clients
	@scripts/build-test-vm

# PYTEST_ARGS='-k egress' narrows the end-to-end tests.
test: test-assets build
	$(CARGO) test --release --locked --lib
	@tests/run $(BINARY) $(PYTEST_ARGS)

# BENCH_ARGS='starts network' chooses groups of rows.
bench:
	@scripts/deps bench
	@$(MAKE) --no-print-directory build
	@benches/run $(BINARY) $(BENCH_ARGS)

lint:
	@scripts/deps lint
	@scripts/lint

# Does not build, so that it can run under sudo, which has no cargo.
install:
	@PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' scripts/install $(BINARY)

deb: build
	@scripts/build-deb $(BINARY) $(or $(CARGO_TARGET_DIR),target)/deb

image: deps build
	@scripts/build-image $(BINARY) $(or $(CARGO_TARGET_DIR),target)/image
