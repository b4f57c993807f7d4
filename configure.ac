AC_PREREQ([2.69])
AC_INIT([bpsr], [0.1.0])
AC_CONFIG_SRCDIR([src/bpsr.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([build-aux/m4])
AC_CONFIG_HEADERS([config.h])
AC_CANONICAL_HOST
AM_INIT_AUTOMAKE([1.15 foreign subdir-objects tar-ustar -Wall])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_LN_S
AM_PROG_AR
LT_INIT([pic-only])
m4_ifndef([PKG_PROG_PKG_CONFIG], [m4_fatal([install pkg-config, then run autoreconf again])])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([bpsr runs on Linux only])])
AM_CONDITIONAL([HOST_X86_64], [test "$host_cpu" = x86_64])
AM_CONDITIONAL([HOST_AARCH64], [test "$host_cpu" = aarch64])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [make compiler warnings errors])])
AC_ARG_ENABLE([assertions],
  [AS_HELP_STRING([--enable-assertions], [abort when an internal invariant breaks (for tests)])])
AC_ARG_WITH([sanitizer],
  [AS_HELP_STRING([--with-sanitizer=LIST], [build with -fsanitize=LIST, and without jemalloc])],
  [], [with_sanitizer=no])
AC_ARG_WITH([jemalloc],
  [AS_HELP_STRING([--without-jemalloc], [use the C library's allocator in the programs])],
  [], [with_jemalloc=yes])

# Contraction into fused multiply-adds would make sums depend on the instruction set.
BPSR_CFLAGS="-std=c11 -pthread -ffp-contract=off -Wall -Wextra -Wshadow -Wformat=2"
BPSR_CFLAGS="$BPSR_CFLAGS -Wstrict-prototypes -Wmissing-prototypes -Wundef -Wwrite-strings"
AS_IF([test "$enable_werror" = yes], [BPSR_CFLAGS="$BPSR_CFLAGS -Werror"])
AS_IF([test "$with_sanitizer" != no], [
  BPSR_CFLAGS="$BPSR_CFLAGS -fsanitize=$with_sanitizer -fno-sanitize-recover=all"
  BPSR_CFLAGS="$BPSR_CFLAGS -fno-omit-frame-pointer"
  with_jemalloc=no
  enable_assertions=yes])
AS_IF([test "$enable_assertions" = yes],
  [AC_DEFINE([BPSR_ASSERTIONS], [1], [Check internal invariants.])])
AC_SUBST([BPSR_CFLAGS])

# BPSR_NEED(PREFIX, MODULE, DEBIAN-PACKAGE) gathers what is missing, to report it in one line.
missing=
AC_DEFUN([BPSR_NEED], [PKG_CHECK_MODULES([$1], [$2], [], [missing="$missing $3"])])
BPSR_NEED([URING], [liburing >= 2.1], [liburing-dev])
BPSR_NEED([EVENT], [libevent_extra >= 2.1 libevent_core], [libevent-dev])
BPSR_NEED([XXHASH], [libxxhash >= 0.8], [libxxhash-dev])
BPSR_NEED([SODIUM], [libsodium], [libsodium-dev])
BPSR_NEED([HWLOC], [hwloc >= 2.1], [libhwloc-dev])
AS_IF([test "$with_jemalloc" != no], [
  BPSR_NEED([JEMALLOC], [jemalloc], [libjemalloc-dev])
  AC_DEFINE([BPSR_JEMALLOC], [1], [The programs use jemalloc.])])
AS_IF([test -n "$missing"],
  [AC_MSG_ERROR([libraries are missing; on Debian or Ubuntu: apt-get install$missing])])

saved_LIBS=$LIBS
LIBS="$URING_LIBS $LIBS"
AC_CHECK_FUNCS([io_uring_submit_and_wait_timeout])
LIBS=$saved_LIBS

PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes], [have_cmocka=no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])
PKG_CHECK_MODULES([ZLIB], [zlib], [have_zlib=yes], [have_zlib=no])
AM_CONDITIONAL([HAVE_ZLIB], [test "$have_zlib" = yes])

AC_CONFIG_FILES([Makefile bpsr.pc:src/bpsr.pc.in])
AC_OUTPUT

AC_MSG_NOTICE([jemalloc in the programs: $with_jemalloc])
AC_MSG_NOTICE([unit tests (need cmocka): $have_cmocka])
AC_MSG_NOTICE([example trainer (needs zlib): $have_zlib])
