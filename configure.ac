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
# With strict aliasing, GCC 12 keeps a circular list's head in registers across writes to its nodes.
BPSR_CFLAGS="-std=c11 -pthread -ffp-contract=off -fno-strict-aliasing"
BPSR_CFLAGS="$BPSR_CFLAGS -Wall -Wextra -Wshadow -Wformat=2"
BPSR_CFLAGS="$BPSR_CFLAGS -Wstrict-prototypes -Wmissing-prototypes -Wundef -Wwrite-strings"
# gcc clears and copies structs with x86's string instructions, which are slow to start.
saved_CFLAGS=$CFLAGS CFLAGS="$CFLAGS -Werror -mstringop-strategy=libcall"
AC_COMPILE_IFELSE([AC_LANG_SOURCE([])], [BPSR_CFLAGS="$BPSR_CFLAGS -mstringop-strategy=libcall"])
CFLAGS=$saved_CFLAGS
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
BPSR_NEED([OPENSSL], [libssl >= 3.0 libcrypto], [libssl-dev])
BPSR_NEED([JANSSON], [jansson >= 2.13], [libjansson-dev])
BPSR_NEED([HWLOC], [hwloc >= 2.1], [libhwloc-dev])
AS_IF([test "$with_jemalloc" != no], [
  BPSR_NEED([JEMALLOC], [jemalloc], [libjemalloc-dev])
  AC_DEFINE([BPSR_JEMALLOC], [1], [The programs use jemalloc.])])
AS_IF([test -n "$missing"],
  [AC_MSG_ERROR([libraries are missing; on Debian or Ubuntu: apt-get install$missing])])
AC_SUBST([ENGINE_LIBS], ["$URING_LIBS $EVENT_LIBS $XXHASH_LIBS $OPENSSL_LIBS $JANSSON_LIBS -lm"])

saved_LIBS=$LIBS
LIBS="$URING_LIBS $LIBS"
AC_CHECK_FUNCS([io_uring_submit_and_get_events io_uring_submit_and_wait_timeout])
LIBS=$saved_LIBS

# CUDA's driver and NCCL are loaded at run time, so only their headers are needed.
AC_ARG_WITH([cuda],
  [AS_HELP_STRING([--with-cuda@<:@=DIRS@:>@],
    [insist on cuda.h, looking first in these toolkits or site-packages (colons between them)])],
  [], [with_cuda=auto])
AC_ARG_WITH([nccl], [AS_HELP_STRING([--with-nccl@<:@=DIRS@:>@], [the same for nccl.h])],
  [], [with_nccl=auto])
AC_ARG_VAR([CUDA_HOME], [a CUDA toolkit])
AC_ARG_VAR([NCCL_HOME], [an installation of NCCL])
AC_ARG_VAR([CUDA_SITES], [site-packages that may hold NVIDIA's wheels (colons between them)])

# BPSR_FIND_HEADER(HEADER, CHOICE, PLACES, TEST) sets found to "no" or to where it is, and adds to
# CUDA_CPPFLAGS. In PLACES, "-" stands for the compiler's own folders.
AC_DEFUN([BPSR_FIND_HEADER], [
  AC_MSG_CHECKING([for $1])
  found=no
  AS_CASE([$2], [no], [places=], [yes | auto], [places=$3], [places=$2:$3])
  saved_CPPFLAGS=$CPPFLAGS saved_IFS=$IFS IFS=:
  for place in $places; do
    IFS=$saved_IFS flags= first=
    test -n "$place" || continue
    for folder in nvidia/nccl/include nvidia/cuda_runtime/include nvidia/cu13/include include; do
      test -f "$place/$folder/$1" && first=$place/$folder flags=" -isystem $place/$folder"
    done
    # Naming /usr/include again would upset the compiler's own order.
    test "$first" = /usr/include && flags=
    test "$place" = - && first="the compiler's folders"
    test -n "$first" || continue
    for bare in "" " -I$srcdir/src/cuda/bare"; do
      CPPFLAGS="$saved_CPPFLAGS $CUDA_CPPFLAGS$flags$bare"
      AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[#include <$1>]], [[_Static_assert($4, "too old");]])],
        [found=$first CUDA_CPPFLAGS=$CUDA_CPPFLAGS$flags$bare; break 2])
    done
  done
  CPPFLAGS=$saved_CPPFLAGS IFS=$saved_IFS
  AC_MSG_RESULT([$found])
  AS_IF([test "$found" = no && test "$2" != no && test "$2" != auto],
    [AC_MSG_ERROR([there is no usable $1 ($4); config.log says why])])])

CUDA_CPPFLAGS=
nvcc=$(command -v nvcc) && nvcc=$(dirname "$(dirname "$(readlink -f "$nvcc")")")
cuda_places=$CUDA_HOME:$BYTEPS_CUDA_HOME:$CUDA_PATH:$nvcc:/usr/local/cuda:-:$CUDA_SITES
BPSR_FIND_HEADER([cuda.h], [$with_cuda], [$cuda_places], [CUDA_VERSION >= 11010])
cuda_found=$found
AS_CASE([$with_cuda], [no | yes | auto], [], [cuda_places=$with_cuda:$cuda_places])
AS_IF([test "$cuda_found" = no && test "$with_nccl" = auto], [with_nccl=no])
BPSR_FIND_HEADER([nccl.h], [$with_nccl], [$NCCL_HOME:$BYTEPS_NCCL_HOME:$cuda_places],
  [NCCL_VERSION_CODE >= 21801])
nccl_found=$found
AS_IF([test "$cuda_found" = no && test "$nccl_found" != no], [AC_MSG_ERROR([NCCL needs cuda.h])])
AC_SUBST([CUDA_CPPFLAGS])
AM_CONDITIONAL([HAVE_NCCL], [test "$nccl_found" != no])
AS_IF([test "$cuda_found" != no], [AC_DEFINE([BPSR_HAS_CUDA], [1], [There is cuda.h.])])
AS_IF([test "$nccl_found" != no], [AC_DEFINE([BPSR_HAS_NCCL], [1], [There is nccl.h.])])

# So is libfabric.
AC_SEARCH_LIBS([dlopen], [dl])
AC_ARG_WITH([libfabric],
  [AS_HELP_STRING([--with-libfabric@<:@=PREFIX@:>@], [insist on libfabric's headers, for RDMA])],
  [], [with_libfabric=auto])
AS_CASE([$with_libfabric], [no], [FABRIC_CFLAGS=],
  [yes | auto], [FABRIC_CFLAGS=$($PKG_CONFIG --cflags libfabric 2>/dev/null)],
  [FABRIC_CFLAGS="-idirafter $with_libfabric/include"])
AC_SUBST([FABRIC_CFLAGS])
AC_MSG_CHECKING([for libfabric's headers])
have_rdma=no saved_CPPFLAGS=$CPPFLAGS CPPFLAGS="$CPPFLAGS $FABRIC_CFLAGS"
AS_IF([test "$with_libfabric" != no], [AC_COMPILE_IFELSE(
  [AC_LANG_PROGRAM([[#include <rdma/fabric.h>]],
    [[_Static_assert(FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 9, "too old");]])],
  [have_rdma=yes])])
CPPFLAGS=$saved_CPPFLAGS
AC_MSG_RESULT([$have_rdma])
AS_CASE([$have_rdma:$with_libfabric],
  [yes:*], [AC_DEFINE([BPSR_HAS_RDMA], [1], [There is rdma/fabric.h.])],
  [no:no | no:auto], [],
  [AC_MSG_ERROR([there is no rdma/fabric.h of libfabric 1.9 or later; on Debian: libfabric-dev])])
AM_CONDITIONAL([HAVE_RDMA], [test "$have_rdma" = yes])

PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes], [have_cmocka=no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])
PKG_CHECK_MODULES([ZLIB], [zlib], [have_zlib=yes], [have_zlib=no])
AM_CONDITIONAL([HAVE_ZLIB], [test "$have_zlib" = yes])

AC_CONFIG_FILES([Makefile bpsr.pc:src/bpsr.pc.in])
AC_CONFIG_FILES([bpsr-config.cmake:src/bpsr-config.cmake.in])
AC_CONFIG_FILES([bpsr-config-version.cmake:src/bpsr-config-version.cmake.in])
AC_OUTPUT

AC_MSG_NOTICE([jemalloc in the programs: $with_jemalloc])
AC_MSG_NOTICE([CUDA tensors (need cuda.h): $cuda_found])
AC_MSG_NOTICE([NCCL within a machine (needs nccl.h): $nccl_found])
AC_MSG_NOTICE([RDMA (needs the headers of libfabric): $have_rdma])
AC_MSG_NOTICE([unit tests (need cmocka): $have_cmocka])
AC_MSG_NOTICE([example trainer (needs zlib): $have_zlib])
