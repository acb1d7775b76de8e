PREFIX ?= /usr/local
CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
# ARCH=arm64 or ARCH=amd64 makes build, quick-build, deb and image for that architecture, on a machine of either.
ARCH :=
NATIVE := $(if $(filter aarch64,$(shell uname -m)),arm64,amd64)
FOREIGN := $(filter-out $(NATIVE),$(patsubst aarch64,arm64,$(patsubst x86_64,amd64,$(ARCH))))
cross_output = $(TARGET)/cross/$(if $(filter arm64,$1),aarch64,x86_64)-unknown-linux-gnu
OUTPUT := $(if $(FOREIGN),$(call cross_output,$(FOREIGN)),$(TARGET))
BUILD := $(if $(FOREIGN),scripts/cross $(FOREIGN),$(CARGO)) build
BINARY := $(OUTPUT)/release/holdfast
QUICK := $(OUTPUT)/debug/holdfast
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: build quick-build deps run run-vm test-assets arm64-assets quick unit-test test test-all bench lint install deb image multi-image
.NOTPARALLEL:

build:
	$(BUILD) --release --locked

quick-build:
	$(BUILD) --locked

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
	@scripts/build-test-helm
	@scripts/build-test-vm

# What test_arm64.py needs, with an unoptimised binary.
arm64-assets:
	@scripts/build-sysroot arm64
	@scripts/build-test-runsc-arm64
	@scripts/build-test-vm arm64
	@$(MAKE) --no-print-directory quick-build ARCH=arm64

# T='test_sdk.py -k terminal' chooses the end-to-end tests, with pytest's arguments.
quick: test-assets quick-build
	@tests/run $(QUICK) $(T)

unit-test: quick-build
	$(CARGO) test --locked --lib

# The first tier. PYTEST_ARGS='-k egress' narrows the end-to-end tests.
test: test-assets unit-test
	@TEST_SLOW=skip tests/run $(QUICK) $(PYTEST_ARGS)

# The second tier: every end-to-end test on the optimised binary, and then again on Debian's runsc, last test first.
# The three longest guests test an installation, and run once.
test-all: test build arm64-assets
	HISTORIES=10000 $(CARGO) test --locked --lib no_history
	@scripts/build-released
	@scripts/build-test-vm node
	@scripts/build-test-vm cloud
	@tests/run $(BINARY)
	@TEST_RUNSC=debian TEST_ORDER=reverse TEST_WITHOUT='arm64 cloud_init kubelet' tests/run $(BINARY)

# BENCH_ARGS='starts network' chooses groups of rows.
bench: test-assets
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
	@scripts/build-deb $(BINARY) $(TARGET)/deb

image: build
	@scripts/deps
	@scripts/build-image $(BINARY) $(TARGET)/image$(if $(FOREIGN),-$(FOREIGN))

# One image for both architectures.
multi-image: OTHER := $(filter-out $(NATIVE),amd64 arm64)
multi-image:
	@$(MAKE) --no-print-directory image ARCH=$(NATIVE)
	@$(MAKE) --no-print-directory image ARCH=$(OTHER)
	@version=$${VERSION:-$$($(TARGET)/release/holdfast --version | cut -d' ' -f2)}; \
		scripts/join_images.py $(patsubst %,oci:$(TARGET)/%/oci:$$version,multi-image image image-$(OTHER))
