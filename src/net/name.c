#include "net/name.h"

#include "base/util.h"

struct bpsr_name_part bpsr_name_part(const char *text) {
    struct bpsr_name_part part = {0};
    if (text[0] == '\0')
        return part;
    part.hash = bpsr_id_of_text(text);
    size_t length = strlen(text), half = (sizeof part.text - sizeof "...") / 2;
    /* Long names tend to differ at their ends. */
    if (length < sizeof part.text)
        bpsr_text_copy(part.text, sizeof part.text, text);
    else
        bpsr_text_append(part.text, sizeof part.text, "%.*s...%s", (int)half, text,
                         text + length - half);
    bpsr_text_tame(part.text);
    return part;
}

/* ---- Masters ---- */

static bool has_address(const struct bpsr_master *master, const struct bpsr_ip *address) {
    for (uint32_t i = 0; i < master->address_count; i++) {
        if (memcmp(&master->addresses[i], address, sizeof *address) == 0)
            return true;
    }
    return false;
}

void bpsr_master_presume_here(struct bpsr_master *master) {
    master->machine = bpsr_host_id();
    master->address_count = bpsr_host_addresses(master->addresses, BPSR_MOST_MASTER_ADDRESSES);
}

void bpsr_master_locate(struct bpsr_master *master, const struct bpsr_lookup *lookup) {
    struct bpsr_ip found[BPSR_LOOKUP_ADDRESSES];
    for (uint32_t i = 0; i < lookup->count; i++) {
        found[i] = bpsr_ip_of((const struct sockaddr *)&lookup->addresses[i].storage);
        if (bpsr_ip_is_local(&found[i]) || has_address(master, &found[i]))
            return;
    }
    master->machine = (struct bpsr_id){0};
    master->address_count = lookup->count;
    memcpy(master->addresses, found, lookup->count * sizeof *found);
}

static bool is_resolved(const struct bpsr_master *master) {
    return bpsr_master_is_here(master) || master->address_count > 0;
}

/* Whoever writes 127.0.0.2 beside 127.0.0.1 means another host. */
static bool is_numbered_loopback(const struct bpsr_master *master) {
    return strncmp(master->endpoint.host, "127.", 4) == 0;
}

static bool masters_match(const struct bpsr_master *a, const struct bpsr_master *b,
                          bool expects_others) {
    if (a->endpoint.port != b->endpoint.port)
        return false;
    bool spelled_alike = bpsr_text_same(a->endpoint.host, b->endpoint.host);
    if (!is_resolved(a) || !is_resolved(b))
        return spelled_alike;
    if (spelled_alike && !expects_others && !a->has_all_ranks && !b->has_all_ranks)
        return true;
    /* Not by their addresses: a container bridge has the same one on every machine. */
    if (bpsr_master_is_here(a) && bpsr_master_is_here(b))
        return bpsr_id_equal(a->machine, b->machine) &&
               (spelled_alike || !is_numbered_loopback(a) || !is_numbered_loopback(b));
    for (uint32_t i = 0; i < a->address_count; i++) {
        if (has_address(b, &a->addresses[i]))
            return true;
    }
    return false;
}

static void append_master(const struct bpsr_master *master, char *out, size_t capacity) {
    const char *space = out[0] != '\0' ? " " : "";
    if (master->endpoint.host[0] == '\0') {
        if (master->endpoint.port != 0)
            bpsr_text_append(out, capacity, "%sMASTER_PORT=%u", space, master->endpoint.port);
        return;
    }
    bpsr_text_append(out, capacity, "%sMASTER_ADDR=%s", space, master->endpoint.host);
    struct bpsr_ip_text first = bpsr_ip_text(&master->addresses[0]);
    if (master->address_count > 0 && strpbrk(master->endpoint.host, ":") == NULL &&
        (is_numbered_loopback(master) ||
         master->endpoint.host[strspn(master->endpoint.host, "0123456789.")] != '\0'))
        bpsr_text_append(out, capacity, "(%s)", first.text);
    if (master->endpoint.port != 0)
        bpsr_text_append(out, capacity, " MASTER_PORT=%u", master->endpoint.port);
}

/* ---- Names ---- */

bool bpsr_job_name_is_empty(const struct bpsr_job_name *name) {
    return !bpsr_name_part_is_set(&name->id) && !bpsr_name_part_is_set(&name->nonce) &&
           !bpsr_name_part_is_set(&name->launch) && name->master.endpoint.host[0] == '\0';
}

bool bpsr_job_names_match(const struct bpsr_job_name *a, const struct bpsr_job_name *b,
                          bool expects_others) {
    return bpsr_id_equal(a->id.hash, b->id.hash) && bpsr_id_equal(a->nonce.hash, b->nonce.hash) &&
           bpsr_id_equal(a->launch.hash, b->launch.hash) &&
           masters_match(&a->master, &b->master, expects_others);
}

struct bpsr_job_label bpsr_job_name_text(const struct bpsr_job_name *name) {
    const struct bpsr_name_part *parts[] = {&name->id, &name->nonce, &name->launch};
    struct bpsr_job_label out = {""};
    for (size_t i = 0; i < BPSR_COUNT(parts); i++) {
        if (bpsr_name_part_is_set(parts[i]))
            bpsr_text_append(out.text, sizeof out.text, "%s%s", out.text[0] != '\0' ? " " : "",
                             parts[i]->text);
    }
    append_master(&name->master, out.text, sizeof out.text);
    return out;
}

struct bpsr_job_label bpsr_job_label(const struct bpsr_job_name *name) {
    struct bpsr_job_label label = {"a job without a name"}, text = bpsr_job_name_text(name);
    if (text.text[0] != '\0')
        bpsr_text_format(label.text, sizeof label.text, "job \"%.280s\"", text.text);
    return label;
}

static void code_part(struct bpsr_codec *codec, struct bpsr_name_part *part) {
    BPSR_CODE(codec, part->hash);
    BPSR_CODE_TEXT(codec, part->text);
}

void bpsr_code_job_name(struct bpsr_codec *codec, struct bpsr_job_name *name) {
    struct bpsr_master *master = &name->master;
    code_part(codec, &name->id);
    code_part(codec, &name->nonce);
    code_part(codec, &name->launch);
    BPSR_CODE(codec, master->endpoint.port);
    BPSR_CODE_TEXT(codec, master->endpoint.host);
    BPSR_CODE(codec, master->machine);
    BPSR_CODE(codec, master->has_all_ranks);
    BPSR_CODE(codec, master->address_count);
    codec->bad |= master->address_count > BPSR_MOST_MASTER_ADDRESSES;
    if (!codec->bad)
        bpsr_code_bytes(codec, master->addresses,
                        master->address_count * sizeof *master->addresses);
}
