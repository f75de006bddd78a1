/* Launches one pass of a Halide kernel. codegen/cpu/tile_loop.c is the other side. */
#include "native.h"

/* A tensor's address, a float's bits or an int's low 64. None is 0. */
static int read_word(PyObject *value, uint64_t *word) {
  *word = 0;
  if (PyFloat_Check(value)) {
    memcpy(word, &((PyFloatObject *)value)->ob_fval, sizeof *word);
  } else if (PyLong_Check(value)) {
    *word = PyLong_AsUnsignedLongLongMask(value);
  } else if (value != Py_None) {
    return read_address(value, word);
  }
  return DONE;
}

/* run_tiles(report, function, walk, *operands): `report` is called with the function's status, unless that is 0. */
PyObject *run_tiles(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count < 3 || !PyLong_Check(args[1]) || !PyTuple_Check(args[2]))
    return PyErr_Format(PyExc_TypeError, "expected a function, an address, a tuple and the operands");
  int (*function)(const uint64_t *walk, uint64_t *words), status;
  *(void **)&function = PyLong_AsVoidPtr(args[1]);
  Py_ssize_t length = PyTuple_GET_SIZE(args[2]);
  uint64_t words[length + count];
  for (Py_ssize_t i = 0; i < length + count - 3; i++)
    if (read_word(i < length ? PyTuple_GET_ITEM(args[2], i) : args[3 + i - length], &words[i]) != DONE) return NULL;
  Py_BEGIN_ALLOW_THREADS
  status = function(words, words + length);
  Py_END_ALLOW_THREADS
  return status ? PyObject_CallFunction(args[0], "i", status) : Py_NewRef(Py_None);
}
