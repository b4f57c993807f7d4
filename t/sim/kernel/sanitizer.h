/* What AddressSanitizer must be told. In other builds these do nothing. */
#ifndef BPSR_T_SIM_KERNEL_SANITIZER_H
#define BPSR_T_SIM_KERNEL_SANITIZER_H

#ifdef SIM_SANITIZED
#include <sanitizer/asan_interface.h>

#define sanitizer_leave_stack __sanitizer_start_switch_fiber
#define sanitizer_enter_stack __sanitizer_finish_switch_fiber
#define sanitizer_forbid __asan_poison_memory_region
#define sanitizer_allow __asan_unpoison_memory_region
#else
#define sanitizer_leave_stack(saved, bottom, bytes) ((void)(saved), (void)(bottom), (void)(bytes))
#define sanitizer_enter_stack(saved, bottom, bytes) ((void)(saved), (void)(bottom), (void)(bytes))
#define sanitizer_forbid(memory, bytes) ((void)(memory), (void)(bytes))
#define sanitizer_allow(memory, bytes) ((void)(memory), (void)(bytes))
#endif

#endif
