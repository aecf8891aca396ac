// The output of python -m hetsched.broker.records, which describes these.

// clang-format off
enum { MAX_DEVICES = 16 };

enum record_kind {
    SETUP_RECORD,
    DRIVER_RECORD,
    PRELUDE_RECORD,
    LEASE_RECORD,
    HELP_RECORD,
    RECALL_RECORD,
    TIMES_RECORD,
    PREPARE_RECORD,
    PROBE_RECORD,
    NOTICE_RECORD,
    GATHERED_RECORD,
    READY_RECORD,
    ANALYSIS_RECORD,
    FUNCTION_RECORD,
    PLAN_RECORD,
};

struct setup_record {
    struct record record;
    struct span daemon;
    struct span binaries;
};

struct driver_record {
    struct record record;
    struct span id;
    struct span key;
    struct span library;
    struct span platform;
    struct span extensions;
    struct span uuid;
    uint64_t namesake;
    uint64_t position;
    uint64_t largest_group;
    uint64_t in_place_alignment;
    uint64_t has_images_in_place;
    uint64_t caches_builds;
    uint64_t timer_scale_ppb;
    struct span cores;
    struct span image_formats;
};

struct prelude_record {
    struct record record;
    uint64_t device;
    struct span pattern;
    struct span text;
};

struct lease_record {
    struct record record;
    uint64_t id;
    uint64_t device;
    uint64_t ns;
    uint64_t idle_ns;
    uint64_t spare_ns;
    uint64_t stands_ns;
    struct span covered;
};

struct help_record {
    struct record record;
    uint64_t id;
    uint64_t device;
    uint64_t lead;
};

struct recall_record {
    struct record record;
    uint64_t id;
    uint64_t ns;
    uint64_t idle_ns;
};

struct times_record {
    struct record record;
    uint64_t shape;
    struct span ns;
};

struct prepare_record {
    struct record record;
    uint64_t program;
    uint64_t device;
};

struct probe_record {
    struct record record;
    uint64_t shape;
    uint64_t device;
    uint64_t on_copies;
    uint64_t may_be_whole;
};

struct notice_record {
    struct record record;
    struct span text;
};

struct gathered_record {
    struct record record;
    uint64_t id;
    uint64_t succeeded;
    struct span source;
    struct span options;
};

struct ready_record {
    struct record record;
    uint64_t program;
};

struct analysis_record {
    struct record record;
    uint64_t allowed;
    struct span why_barred;
    struct span description;
};

struct function_record {
    struct record record;
    struct span name;
    uint64_t arguments;
    uint64_t read_only;
    uint64_t steering;
    uint64_t alignment;
    uint64_t sees_groups;
    uint64_t is_pure;
    uint64_t is_tuned;
    uint64_t price_ns;
    struct span why_fixed;
    struct span why_whole;
};

struct plan_record {
    struct record record;
    struct span function;
    uint64_t id;
    struct span shape;
    struct span depends;
    uint64_t needs_capture;
    struct span whole;
    struct span pieces;
    uint64_t dimension;
    uint64_t slabs;
    uint64_t probe_slabs;
    struct span least_slabs;
    struct span accesses;
    struct span why_whole;
};

// For each kind, a letter for each field: a number, a text or a list.
#define RECORD_LAYOUTS { \
    "tt", \
    "ttttttnnnnnnnll", \
    "ntt", \
    "nnnnnnl", \
    "nnn", \
    "nnn", \
    "nl", \
    "nn", \
    "nnnn", \
    "t", \
    "nntt", \
    "n", \
    "ntt", \
    "tnnnnnnnntt", \
    "tnllnllnnnllt", \
}
