/* What encryption costs on this machine, and whether it holds a link back. */
#ifndef DOCTOR_CIPHER_H
#define DOCTOR_CIPHER_H

#include "network.h"

void cipher_check(struct findings *findings, const struct bpsr_settings *settings);

/* For an encrypted link from this rank, whose rate was measured on so many reactors. */
void cipher_check_link(struct findings *findings, const struct link *link, uint32_t reactors);

#endif
