/* The warm call of a generated operator: find the plan for these layouts, allocate the outputs, launch.
 *
 * Python plans each new key once, and leaves a recipe (launch/plans.py). Its launch takes the same road as any other.
 */
#include "native.h"

/* In the order of `Recipe` in launch/plans.py. */
enum Field { LAUNCH, ARGUMENTS, KEYWORDS, SLOTS, ALLOCATORS, CONDITIONS, FIELD_COUNT };
#define FIELD(field) PyTuple_GET_ITEM(recipe, field)

typedef struct {
  uint64_t address, end;
} Extent;

_Thread_local PyObject *versioned_by_caller;

static int put_grad_mode(Call *call) {
  bool enabled;
  TRY(read_flag(PyObject_CallNoArgs(hooks.grad_enabled), &enabled));
  return put_word(call, enabled);
}

static int put_layout(Call *call, Node *node, const Accessors *get, PyObject *tensor, bool written, Extent *extent) {
  Layout layout;
  TRY(read_layout(get, tensor, &layout));
  TRY(put_word(call, node->with_alignment ? layout.reading.word : layout.reading.word & ~ALIGNED));
  TRY(put_word(call, layout.rank));
  for (int64_t axis = 0; axis < layout.rank; axis++) {
    TRY(put_word(call, layout.sizes[axis]));
    TRY(put_word(call, layout.strides[axis]));
  }
  if (layout.reading.address) {
    if (!layout.fits) return DECLINED;
    *extent = (Extent){layout.reading.address, layout.reading.address + layout.bytes};
  }
  bool tracked = false, negated, inference = false;
  TRY(read_negated(get, tensor, &negated));
  if (written) TRY(read_inference(get, tensor, &inference));
  if (!node->without_gradients) TRY(read_flag(PyObject_GetAttr(tensor, name.requires_grad), &tracked));
  TRY(put_word(call, tracked | negated << 1 | inference << 2));
  return tracked ? put_grad_mode(call) : DONE;
}

/* Anything else: Python answers None, or (a tuple of facts, its first address, the address after its last). */
static int put_fingerprint(Call *call, Node *node, PyObject *value, Extent *extent) {
  PyObject *answer = PyObject_CallMethodOneArg((PyObject *)node, name.fingerprint, value), *facts;
  if (!answer) return decline_on_error();
  unsigned long long start, end;
  int status = answer == Py_None ? DECLINED : PyArg_ParseTuple(answer, "OKK", &facts, &start, &end) ? DONE : FAILED;
  if (status == DONE) {
    *extent = (Extent){start, end};
    status = put_constant(call, facts, 0);
  }
  Py_DECREF(answer);
  TRY(status);
  return put_grad_mode(call);
}

/* ATen passes dimensions as a list. */
static int put_option(Call *call, PyObject *value) {
  if (!PyList_CheckExact(value)) return put_constant(call, value, 0);
  PyObject *items = PyList_AsTuple(value);
  int status = items ? put_word(call, TAG_LIST) : FAILED;
  if (status == DONE) status = put_constant(call, items, 0);
  Py_XDECREF(items);
  return status;
}

static int put_operand(Call *call, Node *node, PyObject *value, bool written, Extent *extent) {
  enum Tag tag = tag_of_number(value);
  if (tag != TAG_ABSENT) return put_word(call, tag);
  const Accessors *accessors = accessors_of(Py_TYPE(value));
  if (accessors) return put_layout(call, node, accessors, value, written, extent);
  return PyErr_Occurred() ? FAILED : put_fingerprint(call, node, value, extent);
}

/* Whether an output may be written depends on where it lies among the other operands. */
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

static int describe_operands(Call *call, Node *node) {
  TRY(check_interceptors());
  Extent extents[MAX_PARAMETERS];
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(node->names); i++) {
    PyObject *value = call->bound[i];
    extents[i] = (Extent){0, 0};
    if (PyBytes_AS_STRING(node->kinds)[i] == KIND_CONSTEXPR) TRY(put_option(call, value));
    else TRY(put_operand(call, node, value, i >= node->positional, &extents[i]));
    if (i >= node->positional && value != Py_None) TRY(put_neighbours(call, extents, i));
  }
  return DONE;
}

static int conditions_hold(PyObject *conditions) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(conditions); i++) {
    PyObject *condition = PyTuple_GET_ITEM(conditions, i);
    PyObject *answer = PyObject_CallNoArgs(PyTuple_GET_ITEM(condition, 0));
    int same = answer ? PyObject_RichCompareBool(answer, PyTuple_GET_ITEM(condition, 1), Py_EQ) : -1;
    Py_XDECREF(answer);
    if (same != 1) return same;
  }
  return 1;
}

static int launch(PyObject *recipe, PyObject *const *operands) {
  PyObject *arguments[MAX_KEYWORDS], *converted[MAX_PARAMETERS], *result = NULL;
  Py_ssize_t count = PyTuple_GET_SIZE(FIELD(ARGUMENTS)), owned = 0;
  memcpy(arguments, PySequence_Fast_ITEMS(FIELD(ARGUMENTS)), count * sizeof(PyObject *));
  bool failed = false;
  for (Py_ssize_t i = 0, at = 0; !failed && i < PyTuple_GET_SIZE(FIELD(SLOTS)); i++) {
    PyObject *convert = PyTuple_GET_ITEM(FIELD(SLOTS), i);
    if (convert == Py_False) continue;
    if (convert == Py_None) arguments[at] = operands[i];
    else if ((arguments[at] = PyObject_CallOneArg(convert, operands[i]))) converted[owned++] = arguments[at];
    else failed = true;
    at++;
  }
  if (!failed)
    result = PyObject_Vectorcall(FIELD(LAUNCH), arguments, count - PyTuple_GET_SIZE(FIELD(KEYWORDS)), FIELD(KEYWORDS));
  while (owned) Py_DECREF(converted[--owned]);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

/* `operands` has the inputs, then the outputs. Those that the recipe allocates are filled in. */
static PyObject *follow(PyObject *recipe, PyObject **operands, Py_ssize_t count) {
  Py_ssize_t output_count = PyTuple_GET_SIZE(FIELD(ALLOCATORS)), given = 0;
  if (!output_count) return PyObject_Vectorcall(FIELD(LAUNCH), operands, PyTuple_GET_SIZE(FIELD(SLOTS)), NULL);
  PyObject *outputs = PyTuple_New(output_count), **first = operands + count - output_count;
  for (Py_ssize_t i = 0; outputs && i < output_count; i++) {
    PyObject *allocate = PyTuple_GET_ITEM(FIELD(ALLOCATORS), i);
    given += allocate == Py_None;
    first[i] = allocate == Py_None ? Py_NewRef(first[i]) : PyObject_CallNoArgs(allocate);
    PyTuple_SET_ITEM(outputs, i, first[i]);
    if (!first[i]) Py_CLEAR(outputs);
  }
  if (outputs && FIELD(LAUNCH) != Py_None && launch(recipe, operands) < 0) Py_CLEAR(outputs);
  for (Py_ssize_t i = 0; outputs && given && i < output_count; i++) {
    if (PyTuple_GET_ITEM(FIELD(ALLOCATORS), i) != Py_None || first[i] == versioned_by_caller) continue;
    PyObject *advance = accessors_of(Py_TYPE(first[i])) ? hooks.advance_versions : hooks.advance_unread;
    PyObject *written = PyErr_Occurred() ? NULL : PyTuple_Pack(1, first[i]);
    PyObject *ignored = written ? PyObject_CallOneArg(advance, written) : NULL;
    Py_XDECREF(written);
    Py_XDECREF(ignored);
    if (!ignored) Py_CLEAR(outputs);
  }
  if (outputs && output_count == 1) Py_SETREF(outputs, Py_NewRef(first[0]));
  return outputs;
}

static PyObject *miss(Node *node, Call *call, bool described, PyObject *args, PyObject *kwargs) {
  PyObject *key = described ? key_of(call) : Py_NewRef(Py_None), *result = NULL;
  PyObject *keywords = !key ? NULL : kwargs ? Py_NewRef(kwargs) : PyDict_New();
  if (keywords) result = PyObject_CallMethodObjArgs((PyObject *)node, name.miss, key, args, keywords, NULL);
  Py_XDECREF(keywords);
  Py_XDECREF(key);
  return result;
}

/* NULL without an exception if there is no recipe for the call. */
static PyObject *follow_known(Node *node, Call *call) {
  Entry *entry = find_entry(node, call);
  PyObject *result = NULL;
  if (entry && conditions_hold(PyTuple_GET_ITEM(entry->result, CONDITIONS)) == 1)
    result = follow(entry->result, call->bound, PyTuple_GET_SIZE(node->names));
  Py_XDECREF(entry);
  return result;
}

static PyObject *call_node(Node *node, PyObject *args, PyObject *kwargs) {
  Call call;
  call.args = PySequence_Fast_ITEMS(args);
  call.arg_count = PyTuple_GET_SIZE(args);
  call.keyword_count = kwargs ? PyDict_GET_SIZE(kwargs) : 0;
  int status = call.keyword_count <= MAX_KEYWORDS ? DONE : DECLINED;
  for (Py_ssize_t i = 0, at = 0; status == DONE && i < call.keyword_count; i++)
    PyDict_Next(kwargs, &at, &call.keywords[i], &call.keyword_values[i]);
  if (status == DONE) status = bind_operands(&call, node);
  if (status == DONE) status = describe_operands(&call, node);
  PyObject *result = status == DONE ? follow_known(node, &call) : NULL;
  return result || PyErr_Occurred() ? result : miss(node, &call, status == DONE, args, kwargs);
}

static PyObject *call_operator(PyObject *self, PyObject *args, PyObject *kwargs) {
  PyObject *node = PyObject_GetAttr(self, name._calls), *result = NULL;
  if (node && !PyObject_TypeCheck(node, &NodeType)) PyErr_SetString(PyExc_TypeError, "_calls must be a node");
  else if (node) result = call_node((Node *)node, args, kwargs);
  Py_XDECREF(node);
  return result;
}

/* run_planned(node, args, kwargs) */
PyObject *run_planned(PyObject *module, PyObject *arguments) {
  PyObject *node, *args, *kwargs;
  if (!PyArg_ParseTuple(arguments, "O!O!O!", &NodeType, &node, &PyTuple_Type, &args, &PyDict_Type, &kwargs))
    return NULL;
  return call_node((Node *)node, args, kwargs);
}

/* run_operands(node, *operands): every operand by position, outputs too, which needs no tuple, dict or binding. */
PyObject *run_operands(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  Node *node = count-- && PyObject_TypeCheck(*args, &NodeType) ? (Node *)*args++ : NULL;
  if (!node || count != PyTuple_GET_SIZE(node->names) || count > MAX_PARAMETERS)
    return PyErr_Format(PyExc_TypeError, "expected a node and each of its operands");
  Call call;
  call.word_count = 0;
  memcpy(call.bound, args, count * sizeof(PyObject *));
  int status = describe_operands(&call, node);
  PyObject *result = status == DONE ? follow_known(node, &call) : NULL;
  if (result || PyErr_Occurred()) return result;
  PyObject *operands = PyTuple_New(count);
  for (Py_ssize_t i = 0; operands && i < count; i++) PyTuple_SET_ITEM(operands, i, Py_NewRef(args[i]));
  if (operands) result = miss(node, &call, status == DONE, operands, NULL);
  Py_XDECREF(operands);
  return result;
}

/* Calls to the class's instances go to their `_calls` without a Python frame. It keeps its `__call__`, for Dynamo. */
PyObject *call_natively(PyObject *module, PyObject *type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a class");
  ((PyTypeObject *)type)->tp_call = call_operator;
  return Py_NewRef(type);
}

/* run_recipe(recipe, operands) */
PyObject *run_recipe(PyObject *module, PyObject *args) {
  PyObject *recipe, *given, *operands[MAX_PARAMETERS];
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &recipe, &PyTuple_Type, &given)) return NULL;
  Py_ssize_t count = PyTuple_GET_SIZE(given);
  if (PyTuple_GET_SIZE(recipe) != FIELD_COUNT || count > MAX_PARAMETERS ||
      PyTuple_GET_SIZE(FIELD(ARGUMENTS)) > MAX_KEYWORDS)
    return PyErr_Format(PyExc_ValueError, "expected a recipe with at most %d arguments", MAX_KEYWORDS);
  memcpy(operands, PySequence_Fast_ITEMS(given), count * sizeof(PyObject *));
  return follow(recipe, operands, count);
}
