/* Launches whose arguments are fixed, but for a few operands. Several make a chain, with no Python between them. */
#include "native.h"

#include <stddef.h>

typedef struct Prepared {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *launch;
  PyObject *sources;  /* bytes: the operand for each leading argument */
  PyObject *fixed;    /* the other arguments, with the keywords' values last */
  PyObject *keywords; /* or NULL */
  struct Prepared *then;
  Tail tail;
} Prepared;

static PyObject *prepared_call(PyObject *first, PyObject *const *operands, size_t flagged_count, PyObject *keywords) {
  if (keywords && PyTuple_GET_SIZE(keywords)) return PyErr_Format(PyExc_TypeError, "expected no keywords");
  PyObject *arguments[MAX_KEYWORDS];
  for (Prepared *self = (Prepared *)first; self; self = self->then) {
    Py_ssize_t leading = PyBytes_GET_SIZE(self->sources);
    for (Py_ssize_t i = 0; i < leading; i++) {
      uint8_t source = PyBytes_AS_STRING(self->sources)[i];
      if (source >= PyVectorcall_NARGS(flagged_count)) return PyErr_Format(PyExc_TypeError, "no operand %d", source);
      arguments[i] = operands[source];
    }
    memcpy(arguments + leading, PySequence_Fast_ITEMS(self->fixed), PyTuple_GET_SIZE(self->fixed) * sizeof(PyObject *));
    PyObject *binary = launch_with_tail(self->launch, arguments, self->tail.end, self->keywords, &self->tail);
    if (!binary) return NULL;
    Py_DECREF(binary);
  }
  Py_RETURN_NONE;
}

static PyObject *prepared_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
  static char *spelling[] = {"launch", "sources", "fixed", "keywords", "then", NULL};
  PyObject *launch, *sources, *fixed, *keywords, *then = Py_None;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OSO!O!|O", spelling, &launch, &sources, &PyTuple_Type, &fixed,
                                   &PyTuple_Type, &keywords, &then))
    return NULL;
  Py_ssize_t leading = PyBytes_GET_SIZE(sources), positional = PyTuple_GET_SIZE(fixed) - PyTuple_GET_SIZE(keywords);
  if (positional < 0 || leading + PyTuple_GET_SIZE(fixed) > MAX_KEYWORDS)
    return PyErr_Format(PyExc_ValueError, "expected a value for each keyword, and at most %d arguments", MAX_KEYWORDS);
  if (then != Py_None && !Py_IS_TYPE(then, type)) return PyErr_Format(PyExc_TypeError, "expected a prepared launch");
  Prepared *self = (Prepared *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->vectorcall = prepared_call;
  self->launch = Py_NewRef(launch);
  self->sources = Py_NewRef(sources);
  self->fixed = Py_NewRef(fixed);
  self->keywords = PyTuple_GET_SIZE(keywords) ? Py_NewRef(keywords) : NULL;
  self->then = then == Py_None ? NULL : (Prepared *)Py_NewRef(then);
  Py_ssize_t start = positional;
  while (start && is_immutable(PyTuple_GET_ITEM(fixed, start - 1))) start--;
  self->tail = (Tail){leading + start, leading + positional};
  return (PyObject *)self;
}

#define REFERENCES(each) \
  each(self->launch); each(self->sources); each(self->fixed); each(self->keywords); each(self->then); \
  each(self->tail.kinds)

static int prepared_traverse(Prepared *self, visitproc visit, void *arg) {
  REFERENCES(Py_VISIT);
  return 0;
}

static void prepared_dealloc(Prepared *self) {
  PyObject_GC_UnTrack(self);
  REFERENCES(Py_CLEAR);
  PyMem_Free(self->tail.numbers);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject PreparedType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ferrule.launch._native.Prepared",
    .tp_basicsize = sizeof(Prepared),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Prepared, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = prepared_new,
    .tp_traverse = (traverseproc)prepared_traverse,
    .tp_dealloc = (destructor)prepared_dealloc,
};
