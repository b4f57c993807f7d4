/* One sum in a large job with as many servers as machines, and what that costs each server. */
#ifndef BPSR_T_SIM_SCALE_H
#define BPSR_T_SIM_SCALE_H

void scale_run(int machines, int size);

#endif
