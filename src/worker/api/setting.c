/* The call that shows a variable as the library reads it, for bindings. Any thread. */
#include <unistd.h>

#include "base/variables.h"
#include "worker/session/job.h"

_Static_assert(BPSR_SETTING_BYTES == BPSR_PATH_BYTES, "every value fits");

/* A bad value of another variable is left to those who read that one. */
static int load_for(const struct bpsr_variable *variable, struct bpsr_settings *settings,
                    struct bpsr_fault *fault) {
    const char *const *environment = (const char *const *)environ;
    const char *entries[3] = {NULL};
    size_t count = 0;
    for (const char *const *entry = environment; entry != NULL && *entry != NULL; entry++) {
        size_t length = strcspn(*entry, "=");
        if (count < 2 && (*entry)[length] == '=' && bpsr_variable_find(*entry, length) == variable)
            entries[count++] = *entry;
    }
    /* The whole environment comes first, since some values follow from others. */
    struct bpsr_fault ignored;
    if (bpsr_settings_load_for(0, settings, environment, entries, &ignored) == 0)
        return 0;
    return bpsr_settings_load_for(0, settings, NULL, entries, fault);
}

int bpsr_get_setting(const bpsr_job *job, const char *name, char text[BPSR_SETTING_BYTES]) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (name == NULL || text == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "bpsr_get_setting was given NULL");
    text[0] = '\0';
    const struct bpsr_variable *variable = bpsr_variable_find(name, strlen(name));
    if (variable == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "\"%.80s\" is not a bpsr variable; see bpsr-env(7)", name);
    if (job != NULL) {
        bpsr_settings_text(&job->context.settings, name, text, BPSR_SETTING_BYTES);
        return 0;
    }
    struct bpsr_settings settings;
    int status = load_for(variable, &settings, fault);
    if (status == 0)
        bpsr_settings_text(&settings, name, text, BPSR_SETTING_BYTES);
    explicit_bzero(&settings, sizeof settings);
    return status;
}
