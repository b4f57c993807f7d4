ACLOCAL_AMFLAGS = -I build-aux/m4

AM_CPPFLAGS = -D_GNU_SOURCE -include config.h -I$(top_srcdir)/src \
	$(URING_CFLAGS) $(EVENT_CFLAGS) $(XXHASH_CFLAGS) $(OPENSSL_CFLAGS) $(JEMALLOC_CFLAGS) \
	$(JANSSON_CFLAGS) $(FABRIC_CFLAGS) $(CMOCKA_CFLAGS) $(ZLIB_CFLAGS)
AM_CFLAGS = $(BPSR_CFLAGS)
AM_DISTCHECK_CONFIGURE_FLAGS = --enable-werror --without-cuda

bin_PROGRAMS =
noinst_PROGRAMS =
check_PROGRAMS =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
TESTS =
CLEANFILES =
EXTRA_DIST = CHANGELOG.md CONTRIBUTING.md LICENSE README.md SECURITY.md pyproject.toml docs

include src/module.am
include tools/module.am
include tools/run/module.am
include tools/status/module.am
include tools/bench/module.am
include examples/module.am
include man/module.am
include t/module.am
include t/fabric/module.am
