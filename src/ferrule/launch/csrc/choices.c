/* The fast path of a dispatched function: find the back end that was chosen for such arguments, and call it.
 *
 * Python decides each new key once (backends/dispatch_table.py). A key holds everything that the decision may depend
 * on.
 */
#include "native.h"

/* How much of an argument goes into the key. backends/dispatch_table.py holds the same list. */
enum Depth {
  DEPTH_PLACE,  /* only the devices of its tensors */
  DEPTH_SIZE,   /* everything but the values of floats and of unknown objects */
  DEPTH_VALUE,  /* everything */
  DEPTH_OPTION, /* everything, and the argument is not passed to the back end */
};

static PyTypeObject *tensor_type;
static PyObject *singleton_types, *layout_finder;
static int32_t (*get_layout)(void *handle, int32_t *out); /* 0 is torch.strided */

typedef struct {
  Call call;
  Node *node;
  PyObject *seen; /* on a miss, collects the tensors and objects that the key covers */
  bool has_options, with_gradients;
} Walk;

static int put_value(Walk *walk, PyObject *value, enum Depth depth, int nesting);

static inline int note(Walk *walk, PyObject *value) {
  return walk->seen && PyList_Append(walk->seen, value) < 0 ? FAILED : DONE;
}

/* Keys an object by address. The entry keeps the object alive, so the address is not reused. */
static int put_identity(Walk *walk, void *object) {
  TRY(note(walk, object));
  TRY(put_word(&walk->call, TAG_TOKEN));
  return put_word(&walk->call, (uintptr_t)object);
}

/* Keys a string by content, since a token for each string would be kept forever. */
static int put_text(Call *call, PyObject *text) {
  Py_ssize_t size;
  const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
  if (!bytes) return decline_on_error();
  TRY(put_word(call, WORD(TAG_TEXT, size)));
  for (Py_ssize_t at = 0; at < size; at += 8) {
    uint64_t word = 0;
    memcpy(&word, bytes + at, Py_MIN(8, size - at));
    TRY(put_word(call, word));
  }
  return DONE;
}

static bool is_singleton(PyObject *value) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(singleton_types); i++)
    if (PyObject_TypeCheck(value, (PyTypeObject *)PyTuple_GET_ITEM(singleton_types, i))) return true;
  return false;
}

static inline PyObject *attributes_of(PyObject *value) {
  PyObject **attributes = _PyObject_GetDictPtr(value);
  return attributes && *attributes && PyDict_GET_SIZE(*attributes) ? *attributes : NULL;
}

/* Keys the attributes that libraries set on tensors, as in `weight.is_shuffled = True`. A non-scalar value counts by
 * its identity or type. */
static int put_attributes(Walk *walk, PyObject *attributes) {
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(attributes, &at, &key, &value);) {
    if (!is_immutable(key)) return DECLINED;
    TRY(put_value(walk, key, DEPTH_VALUE, 0));
    if (is_immutable(value)) TRY(put_value(walk, value, DEPTH_VALUE, 0));
    else if (is_singleton(value)) TRY(put_identity(walk, value));
    else TRY(put_identity(walk, Py_TYPE(value)));
  }
  return DONE;
}

/* Runs on the first call, because importing ferrule must open no library. */
static int find_get_layout(void) {
  PyObject *address = PyObject_CallNoArgs(layout_finder);
  if (!address) return FAILED;
  *(void **)&get_layout = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  layout_finder = NULL;
  return PyErr_Occurred() ? FAILED : DONE;
}

static int put_tensor(Walk *walk, PyObject *tensor, enum Depth depth) {
  Call *call = &walk->call;
  const Accessors *get = accessors_of(Py_TYPE(tensor));
  if (!get) return PyErr_Occurred() ? FAILED : DECLINED;
  void *handle = (char *)tensor + get->offset;
  call->saw_device = true;
  if (depth == DEPTH_PLACE) {
    int32_t type, index;
    if (get->device_type(handle, &type) || get->device_index(handle, &index)) return DECLINED;
    if (walk->with_gradients) TRY(put_result_of(call, PyObject_GetAttr(tensor, name.requires_grad)));
    return put_word(call, WORD(TAG_TENSOR, (uint8_t)type | (uint64_t)(uint16_t)index << 8));
  }
  int32_t layout;
  if (!get_layout || get_layout(handle, &layout) || layout || call->reading_count == MAX_PARAMETERS) return DECLINED;

  Py_ssize_t first = 0; /* a check may ask whether `out is x` */
  Reading *reading = &call->readings[call->reading_count++];
  reading->object = tensor;
  while (call->readings[first].object != tensor) first++;
  int64_t rank, *sizes, *strides;
  TRY(read_tensor(get, tensor, reading));
  if (get->rank(handle, &rank) || get->sizes(handle, &sizes) || get->strides(handle, &strides)) return DECLINED;
  TRY(put_word(call, reading->word));
  TRY(put_word(call, reading->address % 16 | first << 8 | rank << 32));
  for (int64_t axis = 0; axis < rank; axis++) {
    TRY(put_word(call, sizes[axis]));
    TRY(put_word(call, strides[axis]));
  }
  TRY(note(walk, tensor));
  TRY(put_identity(walk, Py_TYPE(tensor)));
  if (walk->with_gradients) TRY(put_result_of(call, PyObject_GetAttr(tensor, name.requires_grad)));
  PyObject *attributes = attributes_of(tensor);
  if (attributes) TRY(put_attributes(walk, attributes));
  return put_word(call, TAG_ABSENT);
}

static int put_held(Walk *walk, PyObject *value, enum Depth depth, int nesting) {
  Py_INCREF(value); /* its container may change meanwhile */
  int status = put_value(walk, value, depth, nesting);
  Py_DECREF(value);
  return status;
}

static int put_items(Walk *walk, PyObject *container, enum Depth depth, int nesting) {
  if (nesting == MAX_NESTING || (depth >= DEPTH_VALUE && attributes_of(container))) return DECLINED;
  if (depth != DEPTH_PLACE) TRY(put_identity(walk, Py_TYPE(container)));
  TRY(put_word(&walk->call, TAG_TUPLE));
  if (PyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(container, &at, &key, &value);) {
      if (!is_immutable(key)) return DECLINED;
      TRY(put_value(walk, key, depth, nesting + 1));
      TRY(put_held(walk, value, depth, nesting + 1));
    }
  } else {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(container); i++)
      TRY(put_held(walk, PySequence_Fast_GET_ITEM(container, i), depth, nesting + 1));
  }
  return put_word(&walk->call, TAG_ABSENT);
}

/* Any other object: Python returns a tuple that stands for it, or None if it could change unnoticed. */
static int put_other(Walk *walk, PyObject *value, enum Depth depth, int nesting) {
  TRY(put_identity(walk, Py_TYPE(value)));
  if (depth == DEPTH_SIZE) return DONE;
  TRY(note(walk, value));
  PyObject *facts = PyObject_CallMethodOneArg((PyObject *)walk->node, name.fingerprint, value);
  if (!facts) return decline_on_error();
  bool saw_device = walk->call.saw_device; /* tensors inside an object do not set the call's device */
  int status = facts == Py_None ? DECLINED : put_value(walk, facts, depth, nesting);
  walk->call.saw_device = saw_device;
  Py_DECREF(facts);
  return status;
}

static int put_value(Walk *walk, PyObject *value, enum Depth depth, int nesting) {
  Call *call = &walk->call;
  if (is_immutable(value)) {
    if (depth == DEPTH_PLACE) return DONE;
    if (PyUnicode_CheckExact(value)) return put_text(call, value);
    if (depth == DEPTH_SIZE && PyFloat_CheckExact(value)) return put_word(call, TAG_FLOAT);
    int overflow = 0;
    if (PyLong_CheckExact(value)) PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow ? DECLINED : put_constant(call, value, 0);
  }
  if (PyObject_TypeCheck(value, tensor_type)) return put_tensor(walk, value, depth);
  if (PyTuple_Check(value) || PyList_Check(value) || PyDict_Check(value)) return put_items(walk, value, depth, nesting);
  if (depth == DEPTH_PLACE) return DONE;
  return is_singleton(value) ? put_identity(walk, value) : put_other(walk, value, depth, nesting);
}

/* The node's `kinds` has a depth for each name, and then one for the arguments that have no name. */
static int describe_choice(Walk *walk, PyObject *args, PyObject *kwargs) {
  Call *call = &walk->call;
  Node *node = walk->node;
  const char *depths = PyBytes_AS_STRING(node->kinds);
  Py_ssize_t rest = PyBytes_GET_SIZE(node->kinds) - 1;
  call->word_count = call->reading_count = 0;
  call->saw_device = false;
  if (layout_finder) TRY(find_get_layout());
  TRY(check_interceptors());
  TRY(put_word(call, walk->with_gradients = node->with_gradients));
  TRY(put_word(call, PyTuple_GET_SIZE(args)));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++) {
    TRY(put_value(walk, PyTuple_GET_ITEM(args, i), depths[i < node->positional ? i : rest], 0));
    TRY(put_word(call, TAG_DEFAULT));
  }
  PyObject *keyword, *value;
  for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, &keyword, &value);) {
    PyObject *known = PyDict_GetItemWithError(node->positions, keyword);
    if (!known && PyErr_Occurred()) return FAILED;
    Py_ssize_t position = known ? PyLong_AsSsize_t(known) : rest;
    TRY(known ? put_word(call, WORD(TAG_OBJECT, position)) : put_text(call, keyword));
    TRY(put_held(walk, value, depths[position], 0));
    TRY(put_word(call, TAG_DEFAULT));
    walk->has_options |= depths[position] == DEPTH_OPTION;
  }
  if (!call->saw_device) TRY(put_result_of(call, PyObject_CallNoArgs(hooks.current_device)));
  TRY(put_result_of(call, PyObject_CallNoArgs(hooks.grad_enabled)));
  return put_result_of(call, PyObject_CallNoArgs(hooks.deterministic));
}

/* An entry's `names` pairs each set that a check can read with a snapshot of its contents. */
static bool sets_hold(Entry *entry) {
  for (Py_ssize_t i = 0; entry->names && i < PyTuple_GET_SIZE(entry->names); i++) {
    PyObject *pair = PyTuple_GET_ITEM(entry->names, i);
    if (PyObject_RichCompareBool(PyTuple_GET_ITEM(pair, 0), PyTuple_GET_ITEM(pair, 1), Py_EQ) != 1) return false;
  }
  return true;
}

/* Returns the back end, or else sets `key` and `seen` for a miss. Never inlined: a Walk is large, and must be off the
 * stack before Python runs, since Python may call the function again. */
__attribute__((noinline)) static PyObject *recall(Node *node, PyObject *args, PyObject *kwargs, bool *has_options,
                                                  PyObject **key, PyObject **seen) {
  Walk walk;
  walk.node = node;
  walk.seen = NULL;
  walk.has_options = false;
  Entry *entry = describe_choice(&walk, args, kwargs) == DONE ? find_entry(node, &walk.call) : NULL;
  if (entry && !sets_hold(entry)) Py_CLEAR(entry);
  if (entry) {
    PyObject *implementation = Py_NewRef(entry->result);
    Py_DECREF(entry);
    *has_options = walk.has_options;
    return implementation;
  }
  if (PyErr_Occurred() || !(*seen = walk.seen = PyList_New(0))) return NULL;
  int status = describe_choice(&walk, args, kwargs);
  if (status != FAILED) *key = status == DONE ? key_of(&walk.call) : Py_NewRef(Py_None);
  return NULL;
}

static PyObject *without_options(Node *node, PyObject *kwargs) {
  PyObject *rest = PyDict_Copy(kwargs);
  for (Py_ssize_t i = 0; rest && i < PyTuple_GET_SIZE(node->names); i++) {
    PyObject *option = PyTuple_GET_ITEM(node->names, i);
    int given = PyBytes_AS_STRING(node->kinds)[i] == DEPTH_OPTION ? PyDict_Contains(rest, option) : 0;
    if (given < 0 || (given && PyDict_DelItem(rest, option) < 0)) Py_CLEAR(rest);
  }
  return rest;
}

static PyObject *run_choice(Node *node, PyObject *args, PyObject *kwargs) {
  bool has_options = kwargs != NULL;
  PyObject *key = NULL, *seen = NULL, *result = NULL;
  PyObject *implementation = recall(node, args, kwargs, &has_options, &key, &seen);
  if (key)
    implementation =
        PyObject_CallMethodObjArgs((PyObject *)node, name.miss, key, seen, args, kwargs ? kwargs : Py_None, NULL);
  Py_XDECREF(key);
  Py_XDECREF(seen);
  if (!implementation) return NULL;
  PyObject *passed = has_options ? without_options(node, kwargs) : Py_XNewRef(kwargs);
  if (passed || !has_options) result = PyObject_Call(implementation, args, passed);
  Py_XDECREF(passed);
  Py_DECREF(implementation);
  return result;
}

static PyObject *call_dispatcher(PyObject *self, PyObject *args, PyObject *kwargs) {
  PyObject *node = PyObject_GetAttr(self, name._decisions), *result = NULL;
  if (node && !PyObject_TypeCheck(node, &NodeType)) PyErr_SetString(PyExc_TypeError, "_decisions must be a node");
  else if (node) result = run_choice((Node *)node, args, kwargs);
  Py_XDECREF(node);
  return result;
}

/* run_chosen(dispatcher, args, kwargs) */
PyObject *run_chosen(PyObject *module, PyObject *arguments) {
  PyObject *dispatcher, *args, *kwargs;
  if (!PyArg_ParseTuple(arguments, "OO!O!", &dispatcher, &PyTuple_Type, &args, &PyDict_Type, &kwargs)) return NULL;
  return call_dispatcher(dispatcher, args, kwargs);
}

/* Sends calls of the class's instances to their `_decisions` without a Python frame. `__call__` stays, for Dynamo. */
PyObject *choose_natively(PyObject *module, PyObject *type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a class");
  ((PyTypeObject *)type)->tp_call = call_dispatcher;
  return Py_NewRef(type);
}

/* configure_choices(torch.Tensor, the classes whose instances are keyed by identity, a finder of get_layout) */
PyObject *configure_choices(PyObject *module, PyObject *args) {
  if (!PyArg_ParseTuple(args, "O!O!O", &PyType_Type, &tensor_type, &PyTuple_Type, &singleton_types, &layout_finder))
    return NULL;
  Py_INCREF(args); /* keeps all three */
  Py_RETURN_NONE;
}
