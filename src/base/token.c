#include "base/token.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/text.h"
#include "base/util.h"

#define IN_CONFIG "/bpsr/token"
#define IN_HOME "/.config" IN_CONFIG

enum {
    MOST_FILE_BYTES = 8 * BPSR_TOKEN_BYTES,
    RANDOM_BYTES = 32,
    MADE_BYTES = 2 * RANDOM_BYTES + 1,
};

/* ---- Reading ---- */

static size_t unseen_bytes_at(const char *text, size_t left) {
    /* Byte order marks, and the no-break and zero-width spaces of text pasted from a page. */
    static const char *const marks[] = {"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff", "\xc2\xa0",
                                        "\xe2\x80\x8b"};
    for (size_t i = 0; i < BPSR_COUNT(marks); i++) {
        size_t length = strlen(marks[i]);
        if (length <= left && memcmp(text, marks[i], length) == 0)
            return length;
    }
    return (unsigned char)*text <= ' ';
}

void bpsr_token_clean(char *text, size_t length) {
    size_t kept = 0;
    for (size_t at = 0; at < length;) {
        size_t unseen = unseen_bytes_at(text + at, length - at);
        if (unseen == 0)
            text[kept++] = text[at++];
        at += unseen;
    }
    text[kept] = '\0';
}

/* Cleaning makes ASCII of ASCII in UTF-16, but would garble any other character. */
static bool is_utf16_beyond_ascii(const char *content, size_t length) {
    if (length < 2 || (memcmp(content, "\xff\xfe", 2) != 0 && memcmp(content, "\xfe\xff", 2) != 0))
        return false;
    size_t high = content[0] == '\xff';
    for (size_t at = 2; at + 1 < length; at += 2) {
        if (content[at + high] != 0 || (content[at + 1 - high] & 0x80) != 0)
            return true;
    }
    return false;
}

/* NULL, or what is wrong with the content. */
static const char *take_token(char token[BPSR_TOKEN_BYTES], char *content, size_t length) {
    if (is_utf16_beyond_ascii(content, length))
        return "it is UTF-16, with characters beyond ASCII; save it as UTF-8";
    bpsr_token_clean(content, length);
    if (length == MOST_FILE_BYTES || !bpsr_parse_trim(content, token, BPSR_TOKEN_BYTES))
        return "it is too long for a token, which has at most 1023 bytes";
    return token[0] == '\0' ? "it is empty, or holds only white space" : NULL;
}

int bpsr_token_read(char token[BPSR_TOKEN_BYTES], const char *path, const char *noun,
                    struct bpsr_fault *fault) {
    char content[MOST_FILE_BYTES + 1];
    FILE *file = fopen(path, "re");
    size_t length = file != NULL ? fread(content, 1, MOST_FILE_BYTES, file) : 0;
    const char *cause =
        file == NULL || ferror(file) ? bpsr_errno_text(errno) : take_token(token, content, length);
    if (file != NULL)
        fclose(file);
    explicit_bzero(content, length);
    if (cause == NULL)
        return 0;
    bpsr_fail(fault, BPSR_ERR_CONFIG, "can't read %s \"%.300s\": %s", noun, path, cause);
    bpsr_text_tame(fault->text);
    return fault->status;
}

/* ---- Making the default file ---- */

/* Under sudo -E, root's folders would lock a user out of their own home. Others can't give. */
static void give_to_folders_owner(const char *path) {
    char folder[BPSR_PATH_BYTES + 8];
    struct stat facts;
    snprintf(folder, sizeof folder, "%.*s/", (int)(strrchr(path, '/') - path), path);
    int fd = geteuid() == 0 ? open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    if (fstat(fd, &facts) == 0 && facts.st_uid != 0 && (facts.st_mode & S_IWOTH) == 0)
        (void)!fchownat(fd, strrchr(path, '/') + 1, facts.st_uid, facts.st_gid,
                        AT_SYMLINK_NOFOLLOW);
    close(fd);
}

/* One that can't be made shows when the file is. */
static void make_folders(const char *path) {
    char folder[BPSR_PATH_BYTES];
    for (const char *slash = path; (slash = strchr(slash + 1, '/')) != NULL;) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        if (mkdir(folder, S_IRWXU) == 0)
            give_to_folders_owner(folder);
    }
}

/* These two return 0 or an errno value. */
static int write_random(int fd) {
    uint8_t bits[RANDOM_BYTES];
    char text[MADE_BYTES + 1];
    struct rlimit limit;
    /* Writing past it would kill the caller with SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < MADE_BYTES)
        return EFBIG;
    if (getentropy(bits, sizeof bits) != 0)
        return errno;
    for (size_t i = 0; i < sizeof bits; i++)
        snprintf(text + 2 * i, 4, "%02x\n", bits[i]);
    ssize_t written = write(fd, text, MADE_BYTES);
    if (written >= 0 && written != MADE_BYTES)
        return ENOSPC;
    return written < 0 || fsync(fd) != 0 ? errno : 0;
}

/* The file appears whole or not at all, and the first to come wins. NFS has only link for that,
 * and file systems without links only the rename. */
static int make_file(const char *path) {
    char draft[BPSR_PATH_BYTES + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    make_folders(path);
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return errno;
    give_to_folders_owner(draft);
    int error = write_random(fd);
    close(fd);
    if (error == 0 && link(draft, path) != 0 && errno != EEXIST &&
        renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) != 0 && errno != EEXIST)
        error = errno;
    unlink(draft);
    return error;
}

/* ---- Trusting it ---- */

/* In a home that all may write, as /tmp is in some containers, anyone could have left a token. */
static bool may_be_planted(const char *path) {
    const char *end = path + strlen(path), *home_end = end - strlen(IN_CONFIG);
    if (strlen(path) >= strlen(IN_HOME) && strcmp(end - strlen(IN_HOME), IN_HOME) == 0)
        home_end = end - strlen(IN_HOME);
    char part[BPSR_PATH_BYTES];
    struct stat facts;
    snprintf(part, sizeof part, "%.*s/", (int)(home_end - path), path);
    if (stat(part, &facts) != 0 || (facts.st_mode & S_IWOTH) == 0)
        return false;
    for (const char *part_end = home_end; part_end < end;) {
        part_end = strchrnul(part_end + 1, '/');
        snprintf(part, sizeof part, "%.*s", (int)(part_end - path), path);
        if (lstat(part, &facts) == 0 && facts.st_uid != geteuid() && facts.st_uid != 0)
            return true;
    }
    return false;
}

/* A copy usually has the umask's mode. */
static void close_to_others(const char *path, const struct bpsr_log *log) {
    struct stat facts;
    if (stat(path, &facts) != 0 || (facts.st_mode & (S_IRWXG | S_IRWXO)) == 0)
        return;
    if (facts.st_uid == geteuid() && chmod(path, facts.st_mode & S_IRWXU) == 0)
        bpsr_log(log, BPSR_LOG_WARNING,
                 "the token file %s was open to other users (mode %o), and is now yours alone",
                 path, facts.st_mode & ACCESSPERMS);
    else if ((facts.st_mode & S_IRWXO) != 0)
        bpsr_log(log, BPSR_LOG_WARNING,
                 "the token file %s is open to other users (mode %o); give it mode 600", path,
                 facts.st_mode & ACCESSPERMS);
}

static void join_path(char path[BPSR_PATH_BYTES], const char *folder, const char *rest) {
    snprintf(path, BPSR_PATH_BYTES, "%.1000s%s", strcmp(folder, "/") == 0 ? "" : folder, rest);
}

void bpsr_token_default_path(char path[BPSR_PATH_BYTES], const struct bpsr_settings *settings) {
    path[0] = '\0';
    /* A relative path would mean another file in each working folder. */
    if (settings->config_home[0] == '/')
        join_path(path, settings->config_home, IN_CONFIG);
    else if (settings->home[0] == '/')
        join_path(path, settings->home, IN_HOME);
}

static bool find_accounts_path(char path[BPSR_PATH_BYTES]) {
    char strings[4096];
    struct passwd account, *found = NULL;
    getpwuid_r(geteuid(), &account, strings, sizeof strings, &found);
    if (found != NULL && account.pw_dir[0] == '/')
        join_path(path, account.pw_dir, IN_HOME);
    return path[0] != '\0';
}

int bpsr_token_read_default(char token[BPSR_TOKEN_BYTES], char path[BPSR_PATH_BYTES], bool may_make,
                            const struct bpsr_log *log, struct bpsr_fault *fault) {
    if (path[0] == '\0' && !find_accounts_path(path))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "there is no home for a token file, since HOME is not set");
    struct stat facts;
    int error = may_make && lstat(path, &facts) != 0 ? make_file(path) : 0;
    if (error != 0) {
        bpsr_fail(fault, BPSR_ERR_CONFIG, "can't make the token file \"%.300s\": %s", path,
                  bpsr_errno_text(error));
    } else if (may_be_planted(path)) {
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "the token file \"%.300s\" may be another user's, since all can write to that "
                  "home folder",
                  path);
    } else if (bpsr_token_read(token, path, "the token file", fault) == 0) {
        close_to_others(path, log);
        return 0;
    }
    bpsr_text_tame(fault->text);
    return fault->status;
}
