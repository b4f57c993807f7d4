/* From links to culprits: names the nodes, or else the links, that are blocked or slow. */
#ifndef DOCTOR_DIAGNOSIS_H
#define DOCTOR_DIAGNOSIS_H

#include "network.h"

/* Also sets each site's speeds, if the network is whole. */
void diagnose(struct network *network, struct findings *findings);

#endif
