/* Checks what the kernel offers this process, by trying it as the engine would. */
#ifndef DOCTOR_MACHINE_H
#define DOCTOR_MACHINE_H

#include "findings.h"

/* It leaves no thread running. */
void machine_check(struct findings *findings, const struct bpsr_settings *settings);

#endif
