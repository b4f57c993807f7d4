# Builds the engine onto the simulated kernel. t/sim/run and t/fuzz/run call it from the top of the
# tree, with FLAVOUR set to fast or sanitized. It needs no configure.

OUT := build/sim-$(FLAVOUR)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer \
	-DSIM_SANITIZED

CC_fast := gcc -O2 -g
CC_sanitized := clang -O1 -gline-tables-only $(SANITIZERS)
CC := $(CC_$(FLAVOUR))

LIBRARIES := liburing libevent libxxhash libssl libcrypto jansson
LIBS := $(shell pkg-config --libs $(LIBRARIES)) -lm
# A fortified call has another name, which the stand-ins would miss.
FLAGS := -std=c11 -pthread -ffp-contract=off -fno-strict-aliasing \
	-Werror -Wall -Wextra -Wshadow -Wformat=2 \
	-Wstrict-prototypes -Wmissing-prototypes -Wundef -Wwrite-strings -U_FORTIFY_SOURCE \
	-D_GNU_SOURCE -DBPSR_ASSERTIONS -DPACKAGE_VERSION='"simulated"' -Isrc \
	$(shell pkg-config --cflags $(LIBRARIES))
ENGINE_FLAGS := -D'_Thread_local=__attribute__((section("sim_thread_locals")))'
# So that short runs renew their keys, and widen their links.
ENGINE_FLAGS += -DBPSR_RECORDS_PER_KEY=16 -DBPSR_BUSY_LINK_BYTES=8192
# The fuzzers share the sanitized build, which saves CI a third one.
ENGINE_FLAGS += $(if $(filter sanitized,$(FLAVOUR)),-fsanitize=fuzzer-no-link)

objects = $(patsubst %.c,$(OUT)/%.o,$(1))
SOURCES := $(wildcard src/*/*.c src/*/*/*.c)
ENGINE := $(call objects,$(filter-out %/main.c src/base/program.c,$(SOURCES)))
KERNEL := $(call objects,$(wildcard t/sim/kernel/*.c))
SCENARIOS := $(call objects,$(wildcard t/sim/*.c) t/kernels/reference.c)

.SUFFIXES:
.SECONDARY:
.DELETE_ON_ERROR:

$(OUT)/sim: $(SCENARIOS) $(KERNEL) $(OUT)/engine-simulated.a
	$(CC) -pthread -o $@ $^ $(LIBS)

$(OUT)/%.o: %.c t/sim/build.mk
	mkdir -p $(@D)
	$(CC) $(FLAGS) -MMD -MP -c -o $@ $<

$(ENGINE): FLAGS += $(ENGINE_FLAGS)

# Instrumenting the vector kernels would take longer than all the rest. The scalar ones stand in.
$(OUT)/src/ops/kernels_%.o: FLAGS += -O1 -g0 -fno-sanitize=all
$(OUT)/src/ops/kernels_scalar.o: FLAGS += $(if $(filter fast,$(FLAVOUR)),,-O0 $(SANITIZERS))

# These never run, and AddressSanitizer would see their tables as defined twice.
$(OUT)/src/reactor/uring.o $(OUT)/src/reactor/libevent.o: FLAGS += -fno-sanitize=all

# Pools then take every block from malloc, so that each can leak or be refused, in every flavour.
$(OUT)/src/reactor/pool.o: FLAGS += -D__SANITIZE_ADDRESS__

$(OUT)/engine.a: $(ENGINE)
	rm -f $@
	ar qcs $@ $^

# The engine's calls of X go to libc_X, and its own bpsr_X gives way to the kernel's.
$(OUT)/stand-ins: $(KERNEL)
	nm --defined-only --extern-only $^ | sed -nE \
		-e 's/.* libc_(.*)/--redefine-sym \1=libc_\1/p' \
		-e 's/.* (bpsr_.*)/--weaken-symbol \1/p' >$@

%-simulated.a: %.a $(OUT)/stand-ins
	objcopy @$(OUT)/stand-ins $< $@

# ---- The fuzzers ----

.PHONY: fuzzers
fuzzers: $(OUT)/settings.fuzzer $(OUT)/bodies.fuzzer $(OUT)/handshake.fuzzer $(OUT)/node.fuzzer

$(OUT)/node.fuzzer: $(OUT)/t/fuzz/peer.o
$(OUT)/%.fuzzer: $(OUT)/t/fuzz/%.o $(KERNEL) $(OUT)/engine-simulated.a
	$(CC) -fsanitize=fuzzer -o $@ $(filter %.o,$^) $(filter %.a,$^) $(LIBS)

# ---- The engine with one file changed: t/sim/run writes planted/NAME.c ----

$(OUT)/planted/%.a: $(OUT)/planted/%.c
	$(CC) $(FLAGS) $(ENGINE_FLAGS) -w -c -o $(@:.a=.o) $<
	rm -f $@
	ar qcs $@ $(@:.a=.o)

$(OUT)/planted/%.sim: $(SCENARIOS) $(KERNEL) $(OUT)/planted/%-simulated.a $(OUT)/engine-simulated.a
	$(CC) -pthread -o $@ $(SCENARIOS) $(KERNEL) -Wl,--whole-archive $(OUT)/planted/$*-simulated.a \
		-Wl,--no-whole-archive $(OUT)/engine-simulated.a $(LIBS)

-include $(shell find $(OUT) -name '*.d' 2>/dev/null)
