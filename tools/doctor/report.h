/* Writes the results to standard output. network has no nodes unless a job got far enough. */
#ifndef DOCTOR_REPORT_H
#define DOCTOR_REPORT_H

#include "forecast.h"

void report_text(const struct findings *findings, const struct network *network,
                 const struct forecast *forecast);

/* One object on one line, as bpsr-doctor(1) describes it. False, with errno, if that fails. */
bool report_json(const struct findings *findings, const struct network *network,
                 const struct forecast *forecast);

#endif
