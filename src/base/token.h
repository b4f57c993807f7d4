/* Tokens as people type and store them, and the default token file. What takes a path blocks, and
 * is not for a reactor. No fault or log line holds any of a token. */
#ifndef BPSR_BASE_TOKEN_H
#define BPSR_BASE_TOKEN_H

#include "base/log.h"
#include "base/settings.h"

/* Drops what editors, shells and transfers add unseen: white space, control characters and byte
 * order marks. text has room for length + 1 bytes, and becomes a string. */
void bpsr_token_clean(char *text, size_t length);

/* Gives the file's token, cleaned. A fault calls the file by noun. Returns 0 or BPSR_ERR_CONFIG. */
int bpsr_token_read(char token[BPSR_TOKEN_BYTES], const char *path, const char *noun,
                    struct bpsr_fault *fault);

/* Where the default file is. Empty if the variables don't say. Touches no file. */
void bpsr_token_default_path(char path[BPSR_PATH_BYTES], const struct bpsr_settings *settings);

/* Reads the default file, after making it if it is missing and may_make is set. Any number of
 * processes and machines may do so at once. An empty path becomes the one in the account's home. */
int bpsr_token_read_default(char token[BPSR_TOKEN_BYTES], char path[BPSR_PATH_BYTES], bool may_make,
                            const struct bpsr_log *log, struct bpsr_fault *fault);

#endif
