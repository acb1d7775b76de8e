PREFIX ?= /usr/local
CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
BINARY := $(TARGET)/release/holdfast
QUICK := $(TARGET)/debug/holdfast
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: build quick-build deps run run-vm test-assets quick unit-test test test-all bench lint install deb image
.NOTPARALLEL:

build:
	$(CARGO) build --release --locked

quick-build:
	$(CARGO) build --locked

deps:
	@scripts/deps runsc

run: deps build
	@$(SUDO) scripts/demo $(BINARY) $(or $(HOLDFAST_ASSETS),target/assets)/busybox/busybox

run-vm:
	@scripts/deps runsc vm
	@scripts/build-test-vm
	@$(MAKE) --no-print-directory build
	@scripts/vm.py $(BINARY)

test-assets:
	@scripts/deps vm test
	@scripts/build-test-runsc
	@scripts/build-test-runc
	@scripts/build-test-image
	@scripts/build-test-clients
	@scripts/build-test-services
	@scripts/build-test-vm

# T='test_sdk.py -k terminal' chooses the end-to-end tests, with pytest's arguments.
quick: test-assets quick-build
	@tests/run $(QUICK) $(T)

unit-test: quick-build
	$(CARGO) test --locked --lib

# The first tier. PYTEST_ARGS='-k egress' narrows the end-to-end tests.
test: test-assets unit-test
	@TEST_SLOW=skip tests/run $(QUICK) $(PYTEST_ARGS)

# The second tier: every end-to-end test on the optimised binary, and then again on Debian's runsc, last test first.
test-all: test build
	HISTORIES=10000 $(CARGO) test --locked --lib no_history
	@scripts/build-released
	@tests/run $(BINARY)
	@TEST_RUNSC=debian TEST_ORDER=reverse tests/run $(BINARY)

# BENCH_ARGS='starts network' chooses groups of rows.
bench:
	@scripts/deps runsc bench
	@$(MAKE) --no-print-directory build
	@benches/run $(BINARY) $(BENCH_ARGS)

lint:
	@scripts/deps lint
	@scripts/lint

# Does not build, so that it can run under sudo, which has no cargo.
install:
	@PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' scripts/install $(BINARY)

deb: build
	@scripts/build-deb $(BINARY) $(TARGET)/deb

image: build
	@scripts/deps
	@scripts/build-image $(BINARY) $(TARGET)/image
