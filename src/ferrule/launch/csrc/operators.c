/* An operator's fast path: find the launch plan for the operands, and run it.
 *
 * A cache key is the call's *kind* (dtypes, devices, ranks, flags and options), then where its outputs lie, its sizes
 * and strides, and last the length of the kind. A key with no entry tries the general plans of its kind, whose sizes
 * are expressions. The first that holds gives the key an entry, and only if none does is Python asked.
 */
#include "native.h"

typedef struct {
  uint64_t address, end;
} Extent;

/* The operands' sizes and addresses, which are no part of a call's kind. */
typedef struct {
  bool is_general;        /* whether a general plan can take all the operands */
  Py_ssize_t kind_length; /* in words */
  Py_ssize_t input_count;
  int64_t inputs[MAX_WORDS + MAX_PARAMETERS]; /* sizes and strides, then addresses */
  Extent extents[MAX_PARAMETERS];
} Sizes;

static int put_grad_mode(Call *call) {
  bool enabled;
  TRY(read_flag(PyObject_CallNoArgs(hooks.grad_enabled), &enabled));
  return put_word(call, enabled);
}

static int put_layout(Call *call, Node *node, const Accessors *get, Py_ssize_t position, Sizes *sizes) {
  PyObject *tensor = call->bound[position];
  Layout layout;
  TRY(read_layout(get, tensor, &layout));
  TRY(put_word(call, node->with_alignment ? layout.reading.word : layout.reading.word & ~ALIGNED));
  TRY(put_word(call, layout.rank));
  if (sizes->input_count + 2 * layout.rank > MAX_WORDS) return DECLINED;
  for (int64_t axis = 0; axis < layout.rank; axis++) {
    sizes->inputs[sizes->input_count++] = layout.sizes[axis];
    sizes->inputs[sizes->input_count++] = layout.strides[axis];
  }
  if (!layout.reading.address) sizes->is_general = false; /* only its sizes tell an empty tensor from a freed one */
  else if (!layout.fits) return DECLINED;
  else sizes->extents[position] = (Extent){layout.reading.address, layout.reading.address + layout.bytes};
  bool tracked = false, negated, inference = false;
  TRY(read_negated(get, tensor, &negated));
  if (position >= node->positional) TRY(read_inference(get, tensor, &inference));
  TRY(read_flag(PyObject_GetAttr(tensor, name.requires_grad), &tracked));
  TRY(put_word(call, tracked | negated << 1 | inference << 2));
  return tracked ? put_grad_mode(call) : DONE;
}

/* Any other object: Python returns None, or a tuple of key facts. If the object has memory, that range follows. */
static int put_fingerprint(Call *call, Node *node, Py_ssize_t position, Sizes *sizes) {
  PyObject *answer = PyObject_CallMethodOneArg((PyObject *)node, name.fingerprint, call->bound[position]), *facts;
  if (!answer) return decline_on_error();
  unsigned long long start = 0, end = 0;
  int status = answer == Py_None ? DECLINED : PyArg_ParseTuple(answer, "O|KK", &facts, &start, &end) ? DONE : FAILED;
  if (status == DONE) {
    sizes->is_general &= PyTuple_GET_SIZE(answer) == 1;
    sizes->extents[position] = (Extent){start, end};
    status = put_constant(call, facts, 0);
  }
  Py_DECREF(answer);
  TRY(status);
  return put_grad_mode(call);
}

/* ATen passes dimensions as a list. */
int put_option(Call *call, PyObject *value) {
  if (!PyList_CheckExact(value)) return put_constant(call, value, 0);
  PyObject *items = PyList_AsTuple(value);
  int status = items ? put_word(call, TAG_LIST) : FAILED;
  if (status == DONE) status = put_constant(call, items, 0);
  Py_XDECREF(items);
  return status;
}

static int put_operand(Call *call, Node *node, Py_ssize_t position, Sizes *sizes) {
  PyObject *value = call->bound[position];
  enum Kind kind = PyBytes_AS_STRING(node->kinds)[position];
  if (kind == KIND_CONSTEXPR) return put_option(call, value);
  enum Tag tag = tag_of_number(value);
  if (kind == KIND_I64) { /* a variable of general plans, as a tensor's sizes are */
    if (tag != TAG_I64 || sizes->input_count == MAX_WORDS) return DECLINED;
    sizes->inputs[sizes->input_count++] = PyLong_AsLongLong(value);
    return DONE;
  }
  if (tag == TAG_FLOAT || (tag != TAG_ABSENT && !node->with_constants)) return put_word(call, tag);
  /* A lookup of a static type, such as str or torch.dtype, would evict a tensor class from the accessor cache. */
  bool heap = PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE);
  const Accessors *accessors = heap ? accessors_of(Py_TYPE(value)) : NULL;
  if (accessors) return put_layout(call, node, accessors, position, sizes);
  if (PyErr_Occurred()) return FAILED;
  if (node->with_constants && !heap) return put_constant(call, value, 0);
  return put_fingerprint(call, node, position, sizes);
}

/* Keys an output's offset from each operand that it overlaps, since that decides whether it may be written. */
static int put_neighbours(Call *call, const Extent *extents, Py_ssize_t output) {
  for (Py_ssize_t i = 0; i < output; i++) {
    bool near = extents[i].address < extents[output].end && extents[output].address < extents[i].end;
    TRY(put_word(call, near));
    if (near) TRY(put_word(call, extents[output].address - extents[i].address));
  }
  return DONE;
}

/* Declines while a dispatch mode, a transform or a tracer is active. */
int check_interceptors(void) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(hooks.interceptors); i++) {
    PyObject *answer = PyObject_CallNoArgs(PyTuple_GET_ITEM(hooks.interceptors, i));
    int active = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    if (active) return active < 0 ? FAILED : DECLINED;
  }
  return DONE;
}

static int bind_operands(Call *call, Node *node) {
  Py_ssize_t count = PyTuple_GET_SIZE(node->names);
  if (count > MAX_PARAMETERS) return DECLINED;
  for (Py_ssize_t i = 0; i < call->keyword_count; i++)
    if (PyDict_Contains(node->positions, call->keywords[i]) != 1) return PyErr_Occurred() ? FAILED : DECLINED;
  call->word_count = 0;
  TRY(bind_arguments(call, node, count));
  for (Py_ssize_t i = 0; i < count; i++)
    if (!call->bound[i] && (call->bound[i] = PyTuple_GET_ITEM(node->defaults, i)) == hooks.missing) return DECLINED;
  return DONE;
}

static int describe_operands(Call *call, Node *node, Sizes *sizes) {
  Py_ssize_t count = PyTuple_GET_SIZE(node->names);
  TRY(check_interceptors());
  sizes->is_general = true;
  sizes->input_count = 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    sizes->extents[i] = (Extent){0, 0};
    TRY(put_operand(call, node, i, sizes));
  }
  sizes->kind_length = sizes->is_general ? call->word_count : 0;
  for (Py_ssize_t i = node->positional; i < count; i++)
    if (call->bound[i] != Py_None) TRY(put_neighbours(call, sizes->extents, i));
  for (Py_ssize_t i = 0; i < sizes->input_count; i++) TRY(put_word(call, sizes->inputs[i]));
  return put_word(call, sizes->kind_length);
}

/* Adds an entry for the key, which has the general plan's numbers and borrows the general entry's guards. */
static int specialize(Node *node, Call *call, Entry *general, PyObject *numbers) {
  Entry *entry = (Entry *)EntryType.tp_alloc(&EntryType, 0);
  if (!entry) return -1;
  entry->uses_left = -1;
  entry->result = Py_NewRef(general->result);
  entry->values = Py_NewRef(numbers);
  entry->inner_entry = Py_NewRef(general);
  if (PyDict_GET_SIZE(node->table) >= MAX_ENTRIES) PyDict_Clear(node->table);
  int status = (entry->key = key_of(call)) ? PyDict_SetItem(node->table, entry->key, (PyObject *)entry) : -1;
  Py_XSETREF(node->last, status ? NULL : (Entry *)Py_NewRef(entry));
  Py_DECREF(entry);
  return status;
}

bool still_holds(Entry *entry) { return guards_hold(entry) == 1 && conditions_hold((Plan *)entry->result) == 1; }

/* The first general entry that holds, with its numbers. It moves to the front, as the next call is likely similar. */
static Entry *find_general(Node *node, Call *call, Sizes *sizes, PyObject **numbers) {
  PyObject *kind = PyBytes_FromStringAndSize((const char *)call->words, sizes->kind_length * sizeof(uint64_t));
  PyObject *entries = kind ? Py_XNewRef(PyDict_GetItemWithError(node->general, kind)) : NULL;
  Py_XDECREF(kind);
  if (!entries) return NULL;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(node->names); i++)
    sizes->inputs[sizes->input_count++] = sizes->extents[i].address;
  Entry *entry = NULL;
  for (Py_ssize_t i = 0; !entry && !PyErr_Occurred() && i < PyList_GET_SIZE(entries); i++) {
    PyObject **items = PySequence_Fast_ITEMS(entries);
    Plan *plan = (Plan *)((Entry *)items[i])->result;
    entry = (Entry *)Py_NewRef(items[i]);
    *numbers = evaluate_program(plan->program, plan->number_count, sizes->inputs, sizes->input_count);
    if (!*numbers || !still_holds(entry)) {
      Py_CLEAR(*numbers);
      Py_CLEAR(entry);
    } else if (i < PyList_GET_SIZE(entries) && (items = PySequence_Fast_ITEMS(entries))[i] == (PyObject *)entry) {
      memmove(items + 1, items, i * sizeof(PyObject *));
      items[0] = (PyObject *)entry;
    }
  }
  Py_DECREF(entries);
  return entry;
}

static PyObject *run_general(Node *node, Call *call, Sizes *sizes) {
  PyObject *numbers;
  Entry *general = sizes->kind_length ? find_general(node, call, sizes, &numbers) : NULL;
  if (!general) return NULL;
  Plan *plan = (Plan *)general->result;
  PyObject *result = run_plan(plan, call->bound, numbers);
  /* These sizes may need a binary that the GPU or the compiler refuses. Python then plans a smaller tile, or raises. */
  if (!result && PyErr_ExceptionMatches(plan->refusals)) PyErr_Clear();
  if (result && specialize(node, call, general, numbers) < 0) Py_CLEAR(result);
  Py_DECREF(numbers);
  Py_DECREF(general);
  return result;
}

/* NULL without an exception if no plan serves the call. */
static PyObject *run_known(Node *node, Call *call, Sizes *sizes) {
  Entry *entry = find_entry(node, call), *general = entry ? (Entry *)entry->inner_entry : NULL;
  bool holds = general ? still_holds(general) : entry && conditions_hold((Plan *)entry->result) == 1;
  PyObject *result = holds ? run_plan((Plan *)entry->result, call->bound, general ? entry->values : NULL) : NULL;
  Py_XDECREF(entry);
  return holds || PyErr_Occurred() ? result : run_general(node, call, sizes);
}

static PyObject *miss(Node *node, Call *call, bool described, PyObject *args, PyObject *kwargs) {
  PyObject *key = described ? key_of(call) : Py_NewRef(Py_None), *result = NULL;
  PyObject *keywords = !key ? NULL : kwargs ? Py_NewRef(kwargs) : PyDict_New();
  if (keywords) result = PyObject_CallMethodObjArgs((PyObject *)node, name.miss, key, args, keywords, NULL);
  Py_XDECREF(keywords);
  Py_XDECREF(key);
  return result;
}

static PyObject *call_node(Node *node, PyObject *args, PyObject *kwargs) {
  Call call;
  Sizes sizes;
  call.args = PySequence_Fast_ITEMS(args);
  call.arg_count = PyTuple_GET_SIZE(args);
  call.keyword_count = kwargs ? PyDict_GET_SIZE(kwargs) : 0;
  int status = call.keyword_count <= MAX_KEYWORDS ? DONE : DECLINED;
  for (Py_ssize_t i = 0, at = 0; status == DONE && i < call.keyword_count; i++)
    PyDict_Next(kwargs, &at, &call.keywords[i], &call.keyword_values[i]);
  if (status == DONE) status = bind_operands(&call, node);
  if (status == DONE) status = describe_operands(&call, node, &sizes);
  PyObject *result = status == DONE ? run_known(node, &call, &sizes) : NULL;
  return result || PyErr_Occurred() ? result : miss(node, &call, status == DONE, args, kwargs);
}

/* A callable node: calling it calls the operator. */
PyTypeObject OperatorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ferrule.launch._native.Operator",
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_base = &NodeType,
    .tp_call = (ternaryfunc)call_node,
};

static PyObject *call_operator(PyObject *self, PyObject *args, PyObject *kwargs) {
  PyObject *node = PyObject_GetAttr(self, name._definition), *result = NULL;
  if (node && !PyObject_TypeCheck(node, &NodeType)) PyErr_SetString(PyExc_TypeError, "_definition must be a node");
  else if (node) result = call_node((Node *)node, args, kwargs);
  Py_XDECREF(node);
  return result;
}

/* run_operands(node, *operands): all by position, outputs too, which needs no tuple, dict or binding. */
PyObject *run_operands(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  Node *node = count-- && PyObject_TypeCheck(*args, &NodeType) ? (Node *)*args++ : NULL;
  if (!node || count != PyTuple_GET_SIZE(node->names) || count > MAX_PARAMETERS)
    return PyErr_Format(PyExc_TypeError, "expected a node and each of its operands");
  Call call;
  Sizes sizes;
  call.word_count = 0;
  memcpy(call.bound, args, count * sizeof(PyObject *));
  int status = describe_operands(&call, node, &sizes);
  PyObject *result = status == DONE ? run_known(node, &call, &sizes) : NULL;
  if (result || PyErr_Occurred()) return result;
  PyObject *operands = tuple_of(args, count);
  if (operands) result = miss(node, &call, status == DONE, operands, NULL);
  Py_XDECREF(operands);
  return result;
}

/* Sends calls of the class's instances to their `_definition` without a Python frame. `__call__` stays, for Dynamo. */
PyObject *call_natively(PyObject *module, PyObject *type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a class");
  ((PyTypeObject *)type)->tp_call = call_operator;
  return Py_NewRef(type);
}

static PyObject *call_by_switch(PyObject *self, PyObject *args, PyObject *kwargs) {
  bool on;
  if (read_flag(PyObject_CallMethodNoArgs(self, name._switch), &on) != DONE) return NULL;
  PyObject *target = PyObject_GetAttr(self, on ? name._on : name._off);
  PyObject *result = target ? PyObject_Call(target, args, kwargs) : NULL;
  Py_XDECREF(target);
  return result;
}

/* Likewise, calls go to an instance's `_on` while its `_switch()` is true, and otherwise to its `_off`. */
PyObject *switch_natively(PyObject *module, PyObject *type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a class");
  ((PyTypeObject *)type)->tp_call = call_by_switch;
  return Py_NewRef(type);
}
