/* Carries a call through heuristics, tuners and the jit function. */
#include "native.h"

#include <stddef.h>

static PyObject *enter_layer(PyObject *layer, Call *call);

static int set_keyword(Call *call, PyObject *keyword, PyObject *value, bool may_exist) {
  Py_ssize_t i = may_exist ? 0 : call->keyword_count;
  for (; i < call->keyword_count; i++) {
    int same = PyObject_RichCompareBool(call->keywords[i], keyword, Py_EQ);
    if (same < 0) return -1;
    if (same) break;
  }
  if (i == MAX_KEYWORDS)
    return PyErr_Format(PyExc_TypeError, "A launch takes at most %d keyword arguments.", MAX_KEYWORDS), -1;
  call->keywords[i] = keyword;
  call->keyword_values[i] = value;
  if (i == call->keyword_count) call->keyword_count++;
  return 0;
}

/* Adds the keywords to `dict`, which it steals. Triton's layers see `grid` and `warmup` among them. */
static PyObject *with_keywords(PyObject *dict, Call *call, bool with_grid) {
  if (!dict) return NULL;
  bool failed = with_grid && (PyDict_SetItem(dict, name.grid, call->grid) < 0 ||
                              PyDict_SetItem(dict, name.warmup, call->warmup ? Py_True : Py_False) < 0);
  for (Py_ssize_t i = 0; !failed && i < call->keyword_count; i++)
    failed = PyDict_SetItem(dict, call->keywords[i], call->keyword_values[i]) < 0;
  if (failed) Py_CLEAR(dict);
  return dict;
}

/* The dict that Triton passes to a heuristic or a config's pre_hook. */
static PyObject *arguments_by_name(PyObject *layer, Call *call) {
  PyObject *attribute = PyObject_GetAttr(layer, name.arg_names);
  PyObject *names = attribute ? PySequence_Fast(attribute, "arg_names must be a list") : NULL;
  PyObject *dict = names ? PyDict_New() : NULL;
  for (Py_ssize_t i = 0; dict && i < call->arg_count && i < PySequence_Fast_GET_SIZE(names); i++)
    if (PyDict_SetItem(dict, PySequence_Fast_GET_ITEM(names, i), call->args[i]) < 0) Py_CLEAR(dict);
  Py_XDECREF(names);
  Py_XDECREF(attribute);
  return with_keywords(dict, call, true);
}

static PyObject *enter_inner(PyObject *layer, Call *call) {
  const CachedLayer *seen = cached_layer(layer);
  PyObject *inner = seen && seen->inner ? Py_NewRef(seen->inner) : PyObject_GetAttr(layer, name.fn), *result = NULL;
  if (inner && !Py_EnterRecursiveCall(" in a kernel's decorators")) {
    result = enter_layer(inner, call);
    Py_LeaveRecursiveCall();
  }
  Py_XDECREF(inner);
  return result;
}

static PyObject *run_heuristics(PyObject *layer, Call *call) {
  PyObject *values = PyObject_GetAttr(layer, name.values), *result = NULL;
  PyObject *rules = values ? PyMapping_Items(values) : NULL;
  /* `known` keeps the computed values alive until the launch is over. */
  PyObject *known = rules ? arguments_by_name(layer, call) : NULL;
  bool failed = !known;
  for (Py_ssize_t i = 0; !failed && i < PyList_GET_SIZE(rules); i++) {
    PyObject *keyword, *rule, *seen = NULL, *value = NULL;
    failed = !PyArg_UnpackTuple(PyList_GET_ITEM(rules, i), "heuristics", 2, 2, &keyword, &rule) ||
             !(seen = PyDict_Copy(known)) || !(value = PyObject_CallOneArg(rule, seen)) ||
             PyDict_SetItem(known, keyword, value) < 0;
    if (!failed && PyUnicode_Check(keyword) && !PyUnicode_Compare(keyword, name.grid)) call->grid = value;
    else if (!failed) failed = set_keyword(call, keyword, value, true) < 0;
    Py_XDECREF(seen);
    Py_XDECREF(value);
  }
  call->reading_count = 0; /* users' code may have moved a tensor */
  if (!failed) result = enter_inner(layer, call);
  Py_XDECREF(known);
  Py_XDECREF(rules);
  Py_XDECREF(values);
  return result;
}

static Node *node_of(PyObject *layer, enum Role role) {
  PyObject *node = PyObject_GetAttr(layer, name._ferrule_node);
  if (node && PyObject_TypeCheck(node, &NodeType) && ((Node *)node)->owner == layer) return (Node *)node;
  if (!node && !PyErr_ExceptionMatches(PyExc_AttributeError)) return NULL;
  PyErr_Clear();
  Py_XDECREF(node);
  return (Node *)PyObject_CallFunction(hooks.attach, "Oi", layer, role);
}

/* The entry for this call, or else the result of the layer's `miss`. */
static PyObject *look_up(PyObject *layer, Node *node, Call *call, enum Role role) {
  int status = describe_call(call, node, role);
  Entry *entry = status == DONE ? find_entry(node, call) : NULL;
  call->described_by = entry ? node : NULL;
  if (entry || PyErr_Occurred()) return (PyObject *)entry;
  PyObject *key = status == DONE ? key_of(call) : Py_NewRef(Py_None);
  PyObject *args = key ? tuple_of(call->args, call->arg_count) : NULL;
  PyObject *kwargs = args ? with_keywords(PyDict_New(), call, false) : NULL, *result = NULL;
  if (kwargs)
    result = PyObject_CallMethodObjArgs((PyObject *)node, name.miss, layer, key, args, kwargs, call->grid,
                                        call->warmup ? Py_True : Py_False, NULL);
  Py_XDECREF(kwargs);
  Py_XDECREF(args);
  Py_XDECREF(key);
  call->reading_count = 0;
  return result;
}

static int run_hook(PyObject *layer, Entry *entry, Call *call) {
  PyObject *arguments = arguments_by_name(layer, call);
  PyObject *ignored = arguments ? PyObject_CallOneArg(entry->pre_hook, arguments) : NULL;
  Py_XDECREF(arguments);
  Py_XDECREF(ignored);
  call->reading_count = 0;
  if (!ignored || !call->described_by || !call->tail || !call->tail->by_config) return ignored ? 0 : -1;
  PyObject *blocks = PyTuple_New(call->descriptor_count);
  for (Py_ssize_t i = 0; blocks && i < call->descriptor_count; i++) {
    PyTuple_SET_ITEM(blocks, i, PyObject_GetAttr(call->descriptors[i], name.block_shape));
    if (!PyTuple_GET_ITEM(blocks, i)) Py_CLEAR(blocks);
  }
  if (!blocks) return -1;
  Py_XSETREF(entry->blocks, blocks);
  return 0;
}

/* Gives the descriptors the block shapes that this config's hook gave them last time. */
static int repeat_hook(Entry *entry, Call *call) {
  for (Py_ssize_t i = 0; i < call->descriptor_count; i++)
    if (PyObject_SetAttr(call->descriptors[i], name.block_shape, PyTuple_GET_ITEM(entry->blocks, i))) return -1;
  return 0;
}

static PyObject *run_config(PyObject *layer, Entry *entry, Call *call) {
  const CachedLayer *seen = cached_layer(layer);
  bool is_set = seen && seen->best_config == entry->result;
  if (!is_set && PyObject_SetAttr(layer, name.best_config, entry->result) < 0) return NULL;
  /* Python has checked that the caller passes none of these. */
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(entry->names); i++)
    if (set_keyword(call, PyTuple_GET_ITEM(entry->names, i), PyTuple_GET_ITEM(entry->values, i), false) < 0)
      return NULL;
  bool repeats = call->described_by && call->tail && call->tail->by_config && entry->blocks;
  if (entry->pre_hook != Py_None && !repeats) {
    if (run_hook(layer, entry, call) < 0) return NULL;
  } else if (call->described_by) {
    if (repeats && repeat_hook(entry, call) < 0) return NULL;
    call->config = entry;
  }
  return enter_inner(layer, call);
}

static int find_stream(Entry *entry, void **stream) {
  if (entry->stream_function && !entry->stream_function(entry->device, stream)) return 0;
  PyObject *handle = PyObject_CallOneArg(entry->stream_getter, entry->device_object);
  *stream = handle ? PyLong_AsVoidPtr(handle) : NULL;
  Py_XDECREF(handle);
  return !*stream && PyErr_Occurred() ? -1 : 0;
}

static inline int launch_unlocked(Entry *entry, const long grid[3], void *stream, Call *call, Descriptor *descriptors) {
  int code;
  Py_BEGIN_ALLOW_THREADS /* the driver blocks when its queue is full */
  code = launch_binary(entry, grid, stream, call, descriptors);
  Py_END_ALLOW_THREADS
  return code;
}

static PyObject *outcome(Node *node, Entry *entry, int code) {
  return code ? PyObject_CallMethod((PyObject *)node, "refused", "s", driver_message(code)) : Py_NewRef(entry->result);
}

/* Never inlined, so that launches without descriptors do not pay for its stack frame. */
__attribute__((noinline)) static PyObject *run_with_descriptors(Node *node, Entry *entry, const long grid[3],
                                                                void *stream, Call *call) {
  Descriptor descriptors[MAX_DESCRIPTORS];
  for (int i = 0; i < entry->descriptor_count; i++) {
    int status = read_descriptor(call->descriptors[i], encodings_of(entry) + i, &descriptors[i]);
    if (status == FAILED) return NULL;
    if (status == DECLINED) return PyObject_CallMethod((PyObject *)node, "bad_descriptor", "O", call->descriptors[i]);
    descriptors[i].refusal = 0;
  }
  int code = launch_unlocked(entry, grid, stream, call, descriptors);
  for (int i = 0; code && i < entry->descriptor_count; i++)
    if (descriptors[i].refusal)
      return PyObject_CallMethod((PyObject *)node, "bad_descriptor", "Os", call->descriptors[i], driver_message(code));
  return outcome(node, entry, code);
}

static PyObject *run_binary(Node *node, Entry *entry, Call *call) {
  long grid[3];
  if (call->parameter_count != entry->parameter_count || call->descriptor_count != entry->descriptor_count)
    return PyErr_Format(PyExc_SystemError, "ferrule packed %zd parameters for a binary that takes %d.",
                        call->parameter_count + call->descriptor_count,
                        entry->parameter_count + entry->descriptor_count);
  /* A binary has its config's constants. A formula has the call's sizes too. */
  Tail *kept = call->tail && call->tail->by_config && !is_formula(call->grid) ? call->tail : NULL;
  if (kept && kept->binary == entry) {
    memcpy(grid, kept->grid, sizeof grid);
  } else if (find_grid(node, entry, call, grid) < 0) {
    return NULL;
  } else if (kept) {
    memcpy(kept->grid, grid, sizeof grid);
    Py_XSETREF(kept->binary, (Entry *)Py_NewRef(entry));
  }
  if (!grid[0] || !grid[1] || !grid[2]) return Py_NewRef(entry->result);
  void *stream;
  if (find_stream(entry, &stream) < 0) return NULL;
  if (entry->descriptor_count) return run_with_descriptors(node, entry, grid, stream, call);
  return outcome(node, entry, launch_unlocked(entry, grid, stream, call, NULL));
}

/* Steals the reference to the node. */
static PyObject *run_node(enum Role role, PyObject *layer, Node *node, Call *call) {
  Entry *config = role == ROLE_JIT ? call->config : NULL;
  call->config = NULL;
  PyObject *result = config ? (PyObject *)follow_link(config, node, call) : NULL;
  if (!result && config && !PyErr_Occurred()) result = (PyObject *)find_and_link(config, node, call);
  if (!result && !PyErr_Occurred()) result = look_up(layer, node, call, role);
  if (result && Py_IS_TYPE(result, &EntryType)) {
    Entry *entry = (Entry *)result;
    result = role == ROLE_TUNER ? run_config(layer, entry, call) : run_binary(node, entry, call);
    Py_DECREF(entry);
  }
  Py_DECREF(node);
  return result;
}

static PyObject *run_as(enum Role role, PyObject *layer, Call *call) {
  if (role == ROLE_HEURISTICS) {
    call->config = NULL;
    return run_heuristics(layer, call);
  }
  Node *node = node_of(layer, role);
  if (!node) return NULL;
  cache_layer(layer, node, role);
  return run_node(role, layer, node, call);
}

/* If a layer's `run` was overridden, on its class or its instance, calls that method. */
static PyObject *enter_layer(PyObject *layer, Call *call) {
  const CachedLayer *seen = cached_layer(layer);
  if (seen) return run_node(seen->role, layer, (Node *)Py_NewRef(seen->node), call);
  PyObject *run = PyObject_GetAttr(layer, name.run), *role = NULL, *result = NULL;
  if (!run) return NULL;
  if (PyMethod_Check(run) && PyMethod_GET_SELF(run) == layer)
    role = PyDict_GetItemWithError(hooks.roles, PyMethod_GET_FUNCTION(run));
  if (role) {
    result = run_as(PyLong_AsLong(role), layer, call);
  } else if (!PyErr_Occurred()) {
    PyObject *kwargs = with_keywords(PyDict_New(), call, true);
    if (kwargs) result = PyObject_VectorcallDict(run, call->args, call->arg_count, kwargs);
    Py_XDECREF(kwargs);
  }
  Py_DECREF(run);
  return result;
}

static void start_call(Call *call, PyObject *grid, bool warmup, PyObject *const *args, Py_ssize_t count) {
  call->grid = grid;
  call->warmup = warmup;
  call->config = NULL;
  call->args = args;
  call->tail = NULL;
  call->arg_count = count;
  call->keyword_count = call->reading_count = 0;
}

/* kernel[grid] */
typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *layer, *grid;
} Launch;

static inline PyObject *start_launch(Launch *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                                     Tail *tail) {
  Call call;
  start_call(&call, self->grid, false, args, count);
  call.tail = tail;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++)
    if (set_keyword(&call, PyTuple_GET_ITEM(keywords, i), args[count + i], false) < 0) return NULL;
  return enter_layer(self->layer, &call);
}

static PyObject *launch_call(PyObject *self, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
  return start_launch((Launch *)self, args, PyVectorcall_NARGS(flagged_count), keywords, NULL);
}

static int launch_traverse(Launch *self, visitproc visit, void *arg) {
  Py_VISIT(self->layer);
  Py_VISIT(self->grid);
  return 0;
}

static void launch_dealloc(Launch *self) {
  PyObject_GC_UnTrack(self);
  Py_DECREF(self->layer);
  Py_DECREF(self->grid);
  PyObject_GC_Del(self);
}

PyTypeObject LaunchType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ferrule.launch._native.Launch",
    .tp_basicsize = sizeof(Launch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Launch, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_traverse = (traverseproc)launch_traverse,
    .tp_dealloc = (destructor)launch_dealloc,
};

/* `launch` is usually a kernel[grid], but may be any function. */
PyObject *launch_with_tail(PyObject *launch, PyObject *const *args, Py_ssize_t count, PyObject *keywords, Tail *tail) {
  if (!Py_IS_TYPE(launch, &LaunchType)) return PyObject_Vectorcall(launch, args, count, keywords);
  return start_launch((Launch *)launch, args, count, keywords, tail);
}

PyObject *with_grid(PyObject *layer, PyObject *grid) {
  Launch *launch = PyObject_GC_New(Launch, &LaunchType);
  if (!launch) return NULL;
  launch->vectorcall = launch_call;
  launch->layer = Py_NewRef(layer);
  launch->grid = Py_NewRef(grid);
  PyObject_GC_Track(launch);
  return (PyObject *)launch;
}

/* run(layer, args, kwargs, grid, warmup, role): without a role, the layer's own `run` decides it. */
PyObject *run_layer(PyObject *module, PyObject *arguments) {
  PyObject *layer, *args, *given, *grid, *keyword, *value, *result = NULL;
  int warmup, role = -1;
  if (!PyArg_ParseTuple(arguments, "OO!O!Op|i", &layer, &PyTuple_Type, &args, &PyDict_Type, &given, &grid, &warmup,
                        &role))
    return NULL;
  PyObject *kwargs = PyDict_Copy(given); /* the call borrows from it */
  if (!kwargs) return NULL;
  Call call;
  start_call(&call, grid, warmup, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args));
  bool failed = false;
  for (Py_ssize_t i = 0; !failed && PyDict_Next(kwargs, &i, &keyword, &value);)
    failed = set_keyword(&call, keyword, value, false) < 0;
  if (!failed) result = role < 0 ? enter_layer(layer, &call) : run_as(role, layer, &call);
  Py_DECREF(kwargs);
  return result;
}
