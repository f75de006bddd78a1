/* The fast path: walk a kernel's layers, reduce the arguments to a key, find the entry, launch.
 *
 * This code decides nothing. Python builds an Entry for each key that it wants served here, together with the
 * guards under which the entry stays right. Any other call goes to the layer's `miss` method.
 */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define MAX_PARAMETERS 512
#define MAX_KEYWORDS (MAX_PARAMETERS + 64)
#define MAX_WORDS 2048
#define MAX_ENTRIES 4096 /* a full table is cleared. Only keys that never repeat fill one */
#define MAX_NESTING 16
#define MAX_DESCRIPTORS 24
#define MAX_RANK 5 /* of a descriptor */

enum Role { ROLE_JIT, ROLE_TUNER, ROLE_HEURISTICS };

/* How a parameter was declared. launch/signature.py holds the same list. */
enum Kind {
  KIND_INFERRED, KIND_CONSTEXPR, KIND_POINTER, KIND_BOOL,
  KIND_I8, KIND_I16, KIND_I32, KIND_I64, KIND_U8, KIND_U16, KIND_U32, KIND_U64,
  KIND_FP16, KIND_BF16, KIND_FP32, KIND_FP64, KIND_UNSUPPORTED,
};
#define KEEP_ONE 0x80 /* do_not_specialize: a 1 stays a runtime argument, and multiples of 16 are not told apart */

enum Tag {
  TAG_ABSENT, TAG_NONE, TAG_BOOL, TAG_ONE, TAG_I32, TAG_I64, TAG_U64, TAG_FLOAT, TAG_TENSOR, TAG_OBJECT, TAG_TUPLE,
  TAG_INT_VALUE, TAG_FLOAT_VALUE, TAG_TOKEN, TAG_DEFAULT, TAG_TEXT, TAG_LIST, TAG_SAME, TAG_DESCRIPTOR,
};
#define ALIGNED 0x80
#define NULL_POINTER 0x40 /* a null pointer may be on any device, so it must not share a key with other tensors */
#define WORD(tag, payload) ((uint64_t)(tag) | (uint64_t)(payload) << 8)
#define TRY(step) do { int status_ = (step); if (status_ != DONE) return status_; } while (0)

typedef struct {
  PyObject *holder, *key, *expected; /* borrowed from Entry.guard_list */
  enum { GUARD_ITEM, GUARD_DICT_SIZE, GUARD_LIST_SIZE, GUARD_ELEMENT, GUARD_CELL } kind;
  Py_ssize_t number; /* the size or index */
} Guard;

/* The guards that share a holder. Guards on a dict are skipped while its version is unchanged. */
typedef struct {
  PyObject *dict;   /* NULL for a list or a cell */
  uint64_t version; /* the dict's version when they last held, or 0 */
  Guard *first, *end;
} Watch;

/* A table entry: a config for a tuner, a loaded binary for a jit function, a plan for an operator. */
typedef struct {
  PyObject_HEAD
  PyObject *key, *result, *guard_list;
  Guard *guards; /* in the order of their holders' addresses */
  Watch *watches;
  Py_ssize_t guard_count, watch_count;
  long uses_left; /* negative: no limit */
  /* config */
  PyObject *names, *values, *pre_hook;
  PyObject *blocks; /* the block shapes that the hook gave a plan's descriptors, or NULL */
  /* An entry specialized from a general plan has the plan's numbers as `values`, and its entry as `inner_entry`. */
  /* The config's link: the jit function's node, the binary entry, and the values that the caller left out. */
  PyObject *inner_node, *inner_entry, *supplied;
  PyObject *inner_guards; /* an entry with the binary entry's guards that this entry lacks */
  /* binary */
  PyObject *device_object, *stream_getter;
  int32_t (*stream_function)(int32_t device, void **stream); /* the getter without Python, or NULL */
  void *function, *context;
  int device, parameter_count, threads, shared, cluster, cooperative, pdl;
  long limits[3];
  int descriptor_count;
  PyObject *encodings; /* bytes: an Encoding for each */
} Entry;

/* How a binary takes one descriptor. triton_api/descriptor_arguments.py packs the same fields. */
typedef struct {
  int32_t position; /* the number of other parameters before it */
  int32_t rank, may_round;
  int32_t mapped; /* passed as a CUtensorMap, which the fields below describe, and not as a pointer */
  int32_t mends, swizzle, element_size, element_type, box[MAX_RANK];
} Encoding;

static inline const Encoding *encodings_of(Entry *entry) {
  return (const Encoding *)PyBytes_AS_STRING(entry->encodings);
}

/* One descriptor's parameters. */
typedef struct {
  _Alignas(128) uint64_t map[16];
  uint64_t address;
  int64_t shape[MAX_RANK], strides[MAX_RANK];
  uint8_t pads_with_nan, rounds;
  int refusal; /* the driver's status, if it refused to encode the map */
} Descriptor;

/* The state of one tuner or jit function. Python subclasses it and supplies `miss`. */
typedef struct {
  PyObject_HEAD
  void *owner; /* the layer, not owned: tells a copy.copy of the layer from the original */
  PyObject *names, *positions, *kinds, *defaults, *key_positions, *buckets, *table;
  Py_ssize_t positional;
  Entry *last;
  bool with_gradients; /* whether a dispatched function's key has `requires_grad`, which is slow to read */
  bool with_alignment; /* whether an operator's key tells aligned addresses from others */
  bool with_constants; /* whether an operator's key has the values of all but tensors and floats */
  PyObject *general;   /* of an operator: a list of entries with general plans for each kind of call */
  PyObject *grid_code, *grid_reads; /* the latest grid function's code, and the positions that it reads or None */
  PyObject *grid_steps;             /* its arithmetic, as `steps_of` in launch/grid_functions.py gives it */
  PyObject *grid_meta, *grid_values; /* its last dict, if that holds only ints, and those ints as a tuple */
} Node;

typedef struct {
  PyObject *object;
  uint64_t word, address;
} Reading;

/* How to read one class of tensor. launch/tensors.py packs the same fields. */
typedef struct {
  Py_ssize_t offset; /* of torch's handle within the Python object */
  int32_t (*data)(void *handle, void **out);
  int32_t (*dtype)(void *handle, int32_t *out);
  int32_t (*device_type)(void *handle, int32_t *out);
  int32_t (*device_index)(void *handle, int32_t *out);
  int32_t (*rank)(void *handle, int64_t *out);
  int32_t (*sizes)(void *handle, int64_t **out);
  int32_t (*strides)(void *handle, int64_t **out);
  int32_t (*storage_offset)(void *handle, int64_t *out);
  int32_t (*storage_size)(void *handle, int64_t *out);
  size_t (*element_size)(int32_t dtype);
  size_t keys_offset;                   /* of the dispatch keys within torch's tensor, or 0 if they were not found */
  uint64_t negative_key, versioned_key; /* their bits */
} Accessors;

/* The arrays are borrowed from the tensor, and are valid until Python code runs. */
typedef struct {
  Reading reading;
  int64_t rank, *sizes, *strides;
  int64_t bytes;    /* from the first element to the end of the last */
  bool empty, fits; /* `fits` is false if the storage was freed under the tensor */
} Layout;

/* The state that a plan's launch caches between runs. */
typedef struct {
  /* A run of constant positional arguments, with the key words and parameters that the first layer made of them. */
  Py_ssize_t start, end;
  PyObject *kinds; /* that layer's `kinds`, or NULL before the first run */
  Py_ssize_t word_count, parameter_count;
  uint64_t *numbers; /* the words, then the parameters */
  /* Whether a grid function, and the block shapes that a hook gives the descriptors, depend on the config alone. */
  int by_config;
  Entry *binary; /* the entry for which `grid` is cached */
  long grid[3];
} Tail;

typedef struct {
  int64_t opcode, a, b, c;
} Instruction;

/* _native.pyi describes the fields. */
typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *listing, *constants, *written, *conditions, *program, *refusals;
  Py_ssize_t operand_count, number_count, step_count;
  int32_t result;
  struct Step *steps;
} Plan;

/* One call on its way down the layers. Every reference is borrowed from the caller or an outer layer. */
typedef struct {
  PyObject *grid;
  bool warmup;
  Entry *config; /* of the tuner directly above, if its reading of the arguments is still valid */
  PyObject *const *args;
  Tail *tail; /* or NULL */
  Py_ssize_t arg_count, keyword_count, reading_count;
  PyObject *keywords[MAX_KEYWORDS], *keyword_values[MAX_KEYWORDS];
  Reading readings[MAX_PARAMETERS]; /* tensors that a tuner has read, kept for the jit function below it */
  /* Filled by describe_call. */
  PyObject *bound[MAX_PARAMETERS];
  bool saw_device;
  Node *described_by; /* NULL after a miss */
  Py_ssize_t word_count, parameter_count, descriptor_count;
  uint64_t words[MAX_WORDS], parameters[MAX_PARAMETERS + 2];
  PyObject *descriptors[MAX_DESCRIPTORS]; /* read at the launch, and not counted among the parameters */
} Call;

/* A cached lookup of a layer's attributes. The references are borrowed from its dict, and live as long. */
typedef struct {
  PyObject *layer, *inner, *best_config;
  Node *node;
  enum Role role;
  unsigned type_version;
  uint64_t dict_version;
} CachedLayer;

/* Python's side, set once by configure(). */
typedef struct {
  PyObject *missing, *roles, *attach, *accessors, *read_object, *constant_token, *known_tokens;
  PyObject *current_device, *deterministic, *interceptors, *grad_enabled, *advance_versions, *advance_unread;
  PyObject *descriptor_type, *formula_type, *cdiv, *stock_cdiv;
} Hooks;
extern Hooks hooks;
extern PyTypeObject EntryType, NodeType, LaunchType, RouteType, PlanType;

#define NAMES(each) \
  each(run) each(fn) each(values) each(arg_names) each(grid) each(warmup) each(best_config) each(miss) \
  each(_ferrule_node) each(requires_grad) each(is_neg) each(is_inference) each(fingerprint) each(_definition) \
  each(_decisions) each(out) each(dtype) each(_version) each(_current_level) each(count) each(describe) \
  each(reason_by_layout) each(fall_back_first) each(serve_hidden) each(base) each(shape) each(strides) \
  each(block_shape) each(has_implied_layout) \
  each(padding) each(nan) each(round_f32_to_tf32) each(data_ptr) each(_switch) each(_on) \
  each(_off)
#define DECLARE(text) PyObject *text;
typedef struct { NAMES(DECLARE) } Names;
extern Names name;

enum { FAILED = -1, DECLINED = 0, DONE = 1 };

static inline int put_word(Call *call, uint64_t word) {
  if (call->word_count == MAX_WORDS) return DECLINED;
  call->words[call->word_count++] = word;
  return DONE;
}

/* Changes with every write to the dict. Always 0 from Python 3.13, where attribute writes bypass the version. */
static inline uint64_t dict_version(PyObject *dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return ((PyDictObject *)dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

/* An operator's key has only a number's type. TAG_ABSENT if the value is neither None nor a number that fits. */
static inline enum Tag tag_of_number(PyObject *value) {
  if (value == Py_None) return TAG_NONE;
  if (PyBool_Check(value)) return TAG_BOOL;
  if (PyFloat_CheckExact(value)) return TAG_FLOAT;
  int overflow = 1;
  if (PyLong_CheckExact(value)) PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow ? TAG_ABSENT : TAG_I64;
}

static inline PyObject *key_of(Call *call) {
  return PyBytes_FromStringAndSize((const char *)call->words, call->word_count * sizeof(uint64_t));
}

static inline bool is_immutable(PyObject *value) {
  return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
         PyUnicode_CheckExact(value);
}

static inline PyObject *tuple_of(PyObject *const *items, Py_ssize_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

static inline bool is_formula(PyObject *grid) { return (PyObject *)Py_TYPE(grid) == hooks.formula_type; }

/* hooks.c */
int decline_on_error(void);

/* layers.c */
PyObject *with_grid(PyObject *layer, PyObject *grid);
PyObject *run_layer(PyObject *module, PyObject *arguments);
PyObject *launch_with_tail(PyObject *launch, PyObject *const *args, Py_ssize_t count, PyObject *keywords, Tail *tail);

/* tensors.c */
/* The last class for which `accessors_of` found accessors. */
extern struct TensorClass { PyTypeObject *type; const Accessors *accessors; } latest_class;
const Accessors *accessors_of(PyTypeObject *type); /* NULL for any other class, or with an exception */
int read_tensor(const Accessors *get, PyObject *tensor, Reading *reading);
int read_address(PyObject *value, uint64_t *address);
int read_layout(const Accessors *get, PyObject *tensor, Layout *layout);
int read_flag(PyObject *answer, bool *flag);
int read_negated(const Accessors *get, PyObject *tensor, bool *flag);
int read_inference(const Accessors *get, PyObject *tensor, bool *flag);

/* grids.c */
int find_grid(Node *node, Entry *entry, Call *call, long out[3]);
PyObject *evaluate_formula(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *divide_natively(PyObject *module, PyObject *type);

/* keys.c */
int describe_call(Call *call, Node *node, enum Role role);
int bind_arguments(Call *call, Node *node, Py_ssize_t count);
int put_constant(Call *call, PyObject *value, int depth);
int put_result_of(Call *call, PyObject *result);
PyObject *log_bucket(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* programs.c */
PyObject *evaluate_program(PyObject *program, Py_ssize_t emitted, const int64_t *inputs, Py_ssize_t input_count);

/* plans.c */
extern _Thread_local PyObject *versioned_by_caller; /* an output whose version a plan leaves alone, or NULL */
int conditions_hold(Plan *plan);
PyObject *run_plan(Plan *plan, PyObject *const *operands, PyObject *numbers);

/* operators.c */
extern PyTypeObject OperatorType;
int check_interceptors(void);
int put_option(Call *call, PyObject *value);
bool still_holds(Entry *entry); /* false also with an exception */
PyObject *run_operands(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *call_natively(PyObject *module, PyObject *type);
PyObject *switch_natively(PyObject *module, PyObject *type);

/* lists.c */
PyObject *run_lists(PyObject *module, PyObject *args);

/* choices.c */
PyObject *run_chosen(PyObject *module, PyObject *arguments);
PyObject *choose_natively(PyObject *module, PyObject *type);
PyObject *configure_choices(PyObject *module, PyObject *args);

/* tables.c */
int guards_hold(Entry *entry);
PyObject *guards_beyond(Entry *entry, Entry *checked);
Entry *find_entry(Node *node, Call *call);

/* links.c */
const CachedLayer *cached_layer(PyObject *layer);
void cache_layer(PyObject *layer, Node *node, enum Role role);
Entry *follow_link(Entry *config, Node *node, Call *call);
Entry *find_and_link(Entry *config, Node *node, Call *call);

/* descriptors.c */
PyObject *make_descriptor(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
int note_descriptor(Call *call, PyObject *descriptor);
int put_descriptor(Call *call, PyObject *descriptor);
int read_descriptor(PyObject *descriptor, const Encoding *encoding, Descriptor *out);
int spread_descriptors(Entry *entry, Call *call, Descriptor *descriptors, void **addresses);

/* driver.c */
typedef struct LaunchConfig LaunchConfig;
typedef struct {
  int (*cuDriverGetVersion)(int *);
  int (*cuDeviceGet)(int *, int);
  int (*cuDevicePrimaryCtxRetain)(void **, int);
  int (*cuCtxGetCurrent)(void **);
  int (*cuCtxSetCurrent)(void *);
  int (*cuCtxGetDevice)(int *);
  int (*cuFuncSetAttribute)(void *, int, int);
  int (*cuGetErrorString)(int, const char **);
  int (*cuTensorMapEncodeTiled)(void *, int, unsigned, uint64_t, const uint64_t *, const uint64_t *, const uint32_t *,
                                const uint32_t *, int, int, int, int);
  int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                        void **);
  int (*cuLaunchKernelEx)(const LaunchConfig *, void *, void **, void **);
} Driver;
extern Driver cuda;
int primary_context(int device, void **context);
const char *driver_message(int code);

/* launches.c */
int launch_binary(Entry *entry, const long grid[3], void *stream, Call *call, Descriptor *descriptors);

/* cpu_launches.c */
PyObject *run_tiles(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* crashes.c */
PyObject *watch_crashes(PyObject *module, PyObject *descriptor);
PyObject *watch_stops(PyObject *module, PyObject *unused);
