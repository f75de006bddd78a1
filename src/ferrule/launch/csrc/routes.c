/* The fast path of a routed operator: count it, and run either ferrule's operator or the kernel that PyTorch had.
 *
 * Python subclasses Route (routing/route.py), and is asked about every error and every new reason to fall back.
 */
#include "native.h"

#include <structmember.h>

enum { MAX_WRITTEN = 16 };

/* _native.pyi describes each field. */
#define ROUTE_REFERENCES(each) \
  each(function) each(direct) each(selector) each(original) each(wrap) each(operands) each(written) each(refused) \
  each(fallbacks) each(forward_ad) each(dual) each(bypassed) each(mode_count) each(dynamo_callback) each(set_versions)

typedef struct {
  PyObject_HEAD
  ROUTE_REFERENCES(DECLARE)
  int in_place;
  bool (*grad_enabled)(void);
  void (*set_grad_enabled)(bool);
  unsigned long long routed;
} Route;

/* Set while an operator or a fallback runs. Nested calls go to PyTorch uncounted, which also ends any recursion. */
static _Thread_local bool inside;

/* A place is a position or a keyword. NULL if the call has nothing there. */
static PyObject *argument_at(PyObject *place, PyObject *args, PyObject *kwargs) {
  if (!PyLong_Check(place)) return kwargs ? PyDict_GetItem(kwargs, place) : NULL;
  size_t position = PyLong_AsSsize_t(place);
  return position < (size_t)PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, position) : NULL;
}

static bool is_number(PyObject *value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value) || PyComplex_CheckExact(value);
}

static PyObject *call_original(Route *self, PyObject *given, PyObject *keywords) {
  PyObject *args = tuple_of(PySequence_Fast_ITEMS(given), PyTuple_GET_SIZE(given)), *result = NULL;
  PyObject *kwargs = args && keywords ? PyDict_Copy(keywords) : NULL;
  bool failed = !args || (keywords && !kwargs), before = inside;
  inside = true;
  for (Py_ssize_t i = 0; !failed && i < PyTuple_GET_SIZE(self->operands); i++) {
    PyObject *place = PyTuple_GET_ITEM(self->operands, i), *value = argument_at(place, args, kwargs);
    if (!value || !is_number(value)) continue;
    PyObject *wrapped = PyObject_CallOneArg(self->wrap, value);
    failed = !wrapped || (PyLong_Check(place) ? PyTuple_SetItem(args, PyLong_AsSsize_t(place), Py_NewRef(wrapped))
                                              : PyDict_SetItem(kwargs, place, wrapped)) < 0;
    Py_XDECREF(wrapped);
  }
  if (!failed) result = PyObject_Call(self->original, args, kwargs);
  inside = before;
  Py_XDECREF(kwargs);
  Py_XDECREF(args);
  return result;
}

static int count_fallback(Route *self, PyObject *reason) {
  PyObject *calls = PyDict_GetItem(self->fallbacks, reason);
  PyObject *answer = calls ? PyLong_FromLongLong(PyLong_AsLongLong(calls) + 1)
                           : PyObject_CallMethodOneArg((PyObject *)self, name.count, reason);
  int status = !answer ? -1 : calls ? PyDict_SetItem(self->fallbacks, reason, answer) : 0;
  Py_XDECREF(answer);
  return status;
}

static void mix(uint64_t *hash, uint64_t fact) {
  *hash = (*hash ^ fact) * 0x9E3779B97F4A7C15;
  *hash ^= *hash >> 32;
}

static int mix_value(uint64_t *hash, PyObject *value) {
  if (is_number(value)) return mix(hash, (uintptr_t)Py_TYPE(value)), DONE;
  if (PyList_CheckExact(value)) {
    mix(hash, PyList_GET_SIZE(value));
    PyObject *first = PyList_GET_SIZE(value) ? PyList_GET_ITEM(value, 0) : Py_None;
    return PyList_Check(first) ? DONE : mix_value(hash, first);
  }
  /* Torch's dtypes, devices and formats are static types. A lookup would evict a tensor class from the accessor
   * cache. */
  bool heap = PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE);
  const Accessors *get = heap ? accessors_of(Py_TYPE(value)) : NULL;
  if (PyErr_Occurred()) return FAILED;
  Reading reading;
  int64_t rank;
  if (get && read_tensor(get, value, &reading) == DONE && !get->rank((char *)value + get->offset, &rank))
    return mix(hash, reading.word >> 8), mix(hash, !rank), DONE;
  /* A tensor that cannot be read counts by its dtype, and anything else by its hash. */
  PyObject *subject = heap ? PyObject_GetAttr(value, name.dtype) : Py_NewRef(value);
  Py_hash_t fact = subject ? PyObject_Hash(subject) : -1;
  Py_XDECREF(subject);
  mix(hash, fact);
  return fact == -1 && decline_on_error() == FAILED ? FAILED : DONE;
}

/* A hash of the dtypes, devices and options. Calls that collide still get the right result, from PyTorch. */
static PyObject *outline_of(PyObject *args, PyObject *kwargs) {
  uint64_t hash = 1;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++)
    if (mix_value(&hash, PyTuple_GET_ITEM(args, i)) != DONE) return NULL;
  PyObject *keyword, *value;
  for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, &keyword, &value);)
    if (mix_value(&hash, keyword) != DONE || mix_value(&hash, value) != DONE) return NULL;
  return PyLong_FromUnsignedLongLong(hash);
}

/* Python's methods take the keywords as a dict, even if there are none. */
static PyObject *ask(Route *self, PyObject *method, PyObject *subject, PyObject *args, PyObject *kwargs) {
  PyObject *keywords = kwargs ? Py_NewRef(kwargs) : PyDict_New();
  if (!keywords) return NULL;
  PyObject *answer = PyObject_CallMethodObjArgs((PyObject *)self, method, subject, args, keywords, NULL);
  Py_DECREF(keywords);
  return answer;
}

/* The reason to fall back without trying the operator, or None. */
static PyObject *find_reason(Route *self, PyObject *args, PyObject *kwargs) {
  PyObject *level = PyDict_GetItem(self->forward_ad, name._current_level);
  if (level && PyLong_AsLong(level) >= 0) return Py_NewRef(self->dual);
  PyObject *modes = PyErr_Occurred() ? NULL : PyObject_CallNoArgs(self->mode_count);
  int bypassed = modes ? PyObject_IsTrue(modes) : -1; /* the operator would re-enter the mode, and recurse */
  Py_XDECREF(modes);
  if (bypassed) return bypassed < 0 ? NULL : Py_NewRef(self->bypassed);
  if (!PyDict_GET_SIZE(self->refused)) Py_RETURN_NONE;
  PyObject *outline = outline_of(args, kwargs);
  if (!outline) return NULL;
  PyObject *known = PyDict_GetItem(self->refused, outline), *reason = Py_NewRef(known ? known : Py_None);
  Py_DECREF(outline);
  if (PyDict_Check(reason)) Py_SETREF(reason, ask(self, name.reason_by_layout, reason, args, kwargs));
  return reason;
}

/* The generated operator that the function would pass this call on to, or NULL. */
static PyObject *find_direct(Route *self, PyObject *kwargs) {
  Py_ssize_t count = kwargs ? PyDict_GET_SIZE(kwargs) : 0;
  PyObject *choice = !count ? Py_None : count == 1 ? PyDict_GetItem(kwargs, self->selector) : NULL;
  return choice ? PyDict_GetItem(self->direct, choice) : NULL;
}

static PyObject *call_function(Route *self, PyObject *args, PyObject *kwargs) {
  PyObject *direct = PyTuple_GET_SIZE(args) ? find_direct(self, kwargs) : NULL;
  if (!direct) return PyObject_Call(self->function, args, kwargs);
  if (!self->in_place) return PyObject_Call(direct, args, NULL);
  PyObject *output = PyDict_New(), *result = NULL;
  if (output && !PyDict_SetItem(output, name.out, PyTuple_GET_ITEM(args, 0)))
    result = PyObject_Call(direct, args, output);
  Py_XDECREF(output);
  return result;
}

static int restore_version(Route *self, PyObject *tensor, PyObject *version) {
  PyObject *now = PyObject_GetAttr(tensor, name._version);
  int same = now ? PyObject_RichCompareBool(now, version, Py_EQ) : -1;
  Py_XDECREF(now);
  if (same) return same < 0 ? FAILED : DONE;
  PyObject *ignored = PyObject_CallFunction(self->set_versions, "(O)(O)", tensor, version);
  Py_XDECREF(ignored);
  return ignored ? DONE : FAILED;
}

/* The dispatcher advances the versions of written tensors, so the operator must not. A plan is told to skip the first
 * tensor, which is cheaper than restoring its version. An inference tensor has no version. */
static PyObject *call_keeping_versions(Route *self, PyObject *args, PyObject *kwargs) {
  PyObject *tensors[MAX_WRITTEN], *versions[MAX_WRITTEN], *result = NULL;
  Py_ssize_t count = 0;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->written); i++) {
    PyObject *tensor = argument_at(PyTuple_GET_ITEM(self->written, i), args, kwargs);
    if (!tensor || tensor == Py_None) continue;
    const Accessors *get = accessors_of(Py_TYPE(tensor));
    bool inference;
    if (PyErr_Occurred() || read_inference(get, tensor, &inference) == FAILED) goto done;
    if (inference) continue;
    if (!(versions[count] = PyObject_GetAttr(tensor, name._version))) goto done;
    tensors[count++] = Py_NewRef(tensor);
  }
  versioned_by_caller = count ? tensors[0] : NULL;
  result = call_function(self, args, kwargs);
  versioned_by_caller = NULL;
done:
  while (count--) {
    if (result && restore_version(self, tensors[count], versions[count]) != DONE) Py_CLEAR(result);
    Py_DECREF(versions[count]);
    Py_DECREF(tensors[count]);
  }
  return result;
}

/* Turns the pending error into a refusal, and clears it so that no error of PyTorch's is chained to it. NULL if the
 * error is to be raised. */
static PyObject *take_refusal(Route *self, PyObject *args, PyObject *kwargs) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  PyObject *refusal = ask(self, name.describe, error, args, kwargs);
  if (refusal == Py_None) {
    Py_DECREF(refusal);
    return PyErr_Restore(type, error, traceback), NULL;
  }
  Py_XDECREF(traceback);
  Py_XDECREF(error);
  Py_XDECREF(type);
  return refusal;
}

static PyObject *try_operator(Route *self, PyObject *args, PyObject *kwargs) {
  bool tracking = self->grad_enabled(); /* autograd has recorded the call already, but the inputs still require grad */
  inside = true;
  if (tracking) self->set_grad_enabled(false);
  PyObject *result = (PyTuple_GET_SIZE(self->written) ? call_keeping_versions : call_function)(self, args, kwargs);
  PyObject *refusal = result ? NULL : take_refusal(self, args, kwargs);
  if (tracking) self->set_grad_enabled(true);
  inside = false;
  if (result) self->routed++;
  if (refusal) result = ask(self, name.fall_back_first, refusal, args, kwargs);
  Py_XDECREF(refusal);
  return result;
}

static PyObject *serve(Route *self, PyObject *args, PyObject *kwargs) {
  if (inside) return call_original(self, args, kwargs);
  PyObject *reason = find_reason(self, args, kwargs), *result = NULL;
  if (reason == Py_None) result = try_operator(self, args, kwargs);
  else if (reason && !count_fallback(self, reason)) result = call_original(self, args, kwargs);
  Py_XDECREF(reason);
  return result;
}

static bool is_ready(Route *self) {
  if (!self->function) PyErr_SetString(PyExc_TypeError, "the route is not initialized");
  return self->function;
}

/* Around a graph break Dynamo traces whatever Python runs next, unless it runs beneath a frame that is hidden. */
static PyObject *route_call(Route *self, PyObject *args, PyObject *kwargs) {
  PyObject *callback = is_ready(self) ? PyObject_CallNoArgs(self->dynamo_callback) : NULL;
  if (!callback) return NULL;
  bool watched = callback != Py_None;
  Py_DECREF(callback);
  if (!watched) return serve(self, args, kwargs);
  PyObject *hidden = PyObject_GetAttr((PyObject *)self, name.serve_hidden);
  PyObject *result = hidden ? PyObject_Call(hidden, args, kwargs) : NULL;
  Py_XDECREF(hidden);
  return result;
}

static PyObject *route_serve(Route *self, PyObject *args, PyObject *kwargs) {
  return is_ready(self) ? serve(self, args, kwargs) : NULL;
}

static PyObject *route_call_original(Route *self, PyObject *args, PyObject *kwargs) {
  return is_ready(self) ? call_original(self, args, kwargs) : NULL;
}

static PyObject *route_outline(Route *self, PyObject *args, PyObject *kwargs) { return outline_of(args, kwargs); }

static int route_init(Route *self, PyObject *args, PyObject *kwargs) {
#define SPELL(field) #field,
  static char *spelling[] = {ROUTE_REFERENCES(SPELL) "in_place", "grad_mode", NULL};
  Route given;
  unsigned long long getter, setter;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO!UOOO!O!O!O!O!UUOOOp(KK)", spelling, &given.function, &PyDict_Type,
                                   &given.direct, &given.selector, &given.original, &given.wrap, &PyTuple_Type,
                                   &given.operands, &PyTuple_Type, &given.written, &PyDict_Type, &given.refused,
                                   &PyDict_Type, &given.fallbacks, &PyDict_Type, &given.forward_ad, &given.dual,
                                   &given.bypassed, &given.mode_count, &given.dynamo_callback, &given.set_versions,
                                   &given.in_place, &getter, &setter))
    return -1;
  if (self->function) return PyErr_SetString(PyExc_TypeError, "the route is initialized already"), -1;
  if (!getter || !setter) return PyErr_SetString(PyExc_ValueError, "this torch has no C functions for grad mode"), -1;
  if (PyTuple_GET_SIZE(given.written) > MAX_WRITTEN)
    return PyErr_Format(PyExc_ValueError, "a routed operator writes at most %d tensors", MAX_WRITTEN), -1;
#define TAKE(field) self->field = Py_NewRef(given.field);
  ROUTE_REFERENCES(TAKE)
  self->in_place = given.in_place;
  *(void **)&self->grad_enabled = (void *)getter;
  *(void **)&self->set_grad_enabled = (void *)setter;
  return 0;
}

static int route_traverse(Route *self, visitproc visit, void *arg) {
#define VISIT(field) Py_VISIT(self->field);
  ROUTE_REFERENCES(VISIT)
  return 0;
}

static int route_clear(Route *self) {
#define CLEAR(field) Py_CLEAR(self->field);
  ROUTE_REFERENCES(CLEAR)
  return 0;
}

static void route_dealloc(Route *self) {
  PyObject_GC_UnTrack(self);
  route_clear(self);
  Py_TYPE(self)->tp_free(self);
}

#define METHOD(text) {#text, (PyCFunction)(void (*)(void))route_##text, METH_VARARGS | METH_KEYWORDS}
static PyMethodDef methods[] = {METHOD(serve), METHOD(call_original), METHOD(outline), {NULL}};
static PyMemberDef members[] = {{"routed", T_ULONGLONG, offsetof(Route, routed), READONLY}, {NULL}};

PyTypeObject RouteType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ferrule.launch._native.Route",
    .tp_basicsize = sizeof(Route),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)route_init,
    .tp_call = (ternaryfunc)route_call,
    .tp_methods = methods,
    .tp_members = members,
    .tp_traverse = (traverseproc)route_traverse,
    .tp_clear = (inquiry)route_clear,
    .tp_dealloc = (destructor)route_dealloc,
};
