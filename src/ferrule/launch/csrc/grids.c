/* Turns a launch's grid, a tuple, a formula or a function, into three numbers. */
#include "native.h"

static bool read_plain_grid(PyObject *grid, const long limits[3], long out[3]) {
  if (!PyTuple_Check(grid) && !PyList_CheckExact(grid)) return false;
  Py_ssize_t rank = PySequence_Fast_GET_SIZE(grid);
  if (rank < 1 || rank > 3) return false;
  out[1] = out[2] = 1;
  for (Py_ssize_t i = 0; i < rank; i++) {
    PyObject *size = PySequence_Fast_GET_ITEM(grid, i);
    int overflow;
    if (!PyLong_CheckExact(size)) return false;
    out[i] = PyLong_AsLongAndOverflow(size, &overflow);
    if (out[i] < 0 || out[i] > limits[i]) return false;
  }
  return true;
}

static int analyze(Node *node, PyObject *code) {
  PyObject *answer = PyObject_CallMethod((PyObject *)node, "analyze_grid", "O", code);
  if (!answer) return -1;
  PyObject *old[] = {node->grid_code, node->grid_reads, node->grid_steps, node->grid_meta};
  node->grid_code = Py_NewRef(code);
  node->grid_reads = Py_NewRef(PyTuple_GET_ITEM(answer, 0));
  node->grid_steps = Py_NewRef(PyTuple_GET_ITEM(answer, 1));
  node->grid_meta = NULL;
  for (int i = 0; i < 4; i++) Py_XDECREF(old[i]);
  Py_DECREF(answer);
  return 0;
}

/* launch/grid_functions.py has the same list. */
enum GridStep { ARGUMENT, CONSTANT, CELL, GLOBAL, ATTRIBUTE, ADD, SUBTRACT, MULTIPLY, DIVIDE, CALL };

typedef struct {
  PyObject *object; /* borrowed, or NULL for a number */
  long number;
} Operand;

static inline bool load(PyObject *value, Operand *out) {
  int overflow = 0;
  if (value && PyLong_CheckExact(value)) *out = (Operand){NULL, PyLong_AsLongAndOverflow(value, &overflow)};
  else out->object = value;
  return value && !overflow;
}

/* Takes the operands that end at `right`, and leaves the result in the first. */
static inline bool calculate(enum GridStep step, Operand *right) {
  long *result = &right[-1].number, x = *result, y = right->number;
  if (right[-1].object || right->object) return false;
  if (step == ADD) return !__builtin_add_overflow(x, y, result);
  if (step == SUBTRACT) return !__builtin_sub_overflow(x, y, result);
  if (step == MULTIPLY) return !__builtin_mul_overflow(x, y, result);
  if (x < 0 || y <= 0) return false;
  if (step == DIVIDE) return *result = x / y, true;
  PyObject *callee = right[-2].object;
  right[-2] = (Operand){NULL, x / y + (x % y != 0)};
  return callee == hooks.cdiv || callee == hooks.stock_cdiv;
}

/* Does a grid function's arithmetic with no Python frame. False if it meets anything but ints, modules and `cdiv`, or
 * if the grid is out of range. Nothing has then happened, and the function is called. */
static bool run_steps(PyObject *steps, PyObject *function, Call *call, const long limits[3], long out[3]) {
  if (steps == Py_None) return false;
  const char *codes = PyBytes_AS_STRING(PyTuple_GET_ITEM(steps, 0));
  Py_ssize_t count = PyTuple_GET_SIZE(steps) - 1;
  PyObject *globals = PyFunction_GET_GLOBALS(function), *closure = PyFunction_GET_CLOSURE(function);
  Operand stack[count + 1], *top = stack;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *given = PyTuple_GET_ITEM(steps, 1 + i);
    bool done;
    switch (codes[i]) {
      case ARGUMENT: done = load(call->bound[PyLong_AsSsize_t(given)], ++top); break;
      case CONSTANT: done = load(given, ++top); break;
      case CELL: done = load(PyCell_GET(PyTuple_GET_ITEM(closure, PyLong_AsSsize_t(given))), ++top); break;
      case GLOBAL: done = PyDict_CheckExact(globals) && load(PyDict_GetItem(globals, given), ++top); break;
      case ATTRIBUTE:
        done = top->object && PyModule_CheckExact(top->object) &&
               load(PyDict_GetItem(PyModule_GetDict(top->object), given), top);
        break;
      default:
        done = calculate(codes[i], top);
        top -= codes[i] == CALL ? 2 : 1;
    }
    if (!done) return false;
  }
  for (int axis = 0; axis < 3; axis++) {
    Operand size = axis < top - stack ? stack[1 + axis] : (Operand){NULL, 1};
    if (size.object || size.number < 0 || size.number > limits[axis]) return false;
    out[axis] = size.number;
  }
  return true;
}

static inline Py_ssize_t position_at(PyObject *reads, Py_ssize_t i) {
  return PyLong_AsSsize_t(PyTuple_GET_ITEM(reads, i));
}

static PyObject *every_argument(Node *node, Call *call) {
  PyObject *meta = PyDict_Copy(node->positions);
  for (Py_ssize_t i = 0; meta && i < PyTuple_GET_SIZE(node->names); i++)
    if (PyDict_SetItem(meta, PyTuple_GET_ITEM(node->names, i), call->bound[i]) < 0) Py_CLEAR(meta);
  return meta;
}

/* The grid function cannot modify its dict, so the last dict is reused while it holds the same ints. */
static PyObject *only_arguments(Node *node, Call *call, PyObject *reads) {
  Py_ssize_t count = PyTuple_GET_SIZE(reads), same = 0;
  if (node->grid_meta && reads == node->grid_reads) {
    while (same < count && PyTuple_GET_ITEM(node->grid_values, same) == call->bound[position_at(reads, same)]) same++;
    if (same == count) return Py_NewRef(node->grid_meta);
  }
  PyObject *values = PyTuple_New(count), *meta = values ? PyDict_New() : NULL;
  bool reusable = true;
  for (Py_ssize_t i = 0; meta && i < count; i++) {
    Py_ssize_t position = position_at(reads, i);
    PyTuple_SET_ITEM(values, i, Py_NewRef(call->bound[position]));
    reusable &= PyLong_CheckExact(call->bound[position]);
    if (PyDict_SetItem(meta, PyTuple_GET_ITEM(node->names, position), call->bound[position]) < 0) Py_CLEAR(meta);
  }
  if (meta && reusable && reads == node->grid_reads) {
    Py_XSETREF(node->grid_values, Py_NewRef(values));
    Py_XSETREF(node->grid_meta, Py_NewRef(meta));
  }
  Py_XDECREF(values);
  return meta;
}

/* A dict of every argument would cost more than the rest of the launch, and most grid functions read one or two. */
static PyObject *call_grid_function(Node *node, Call *call) {
  bool is_analyzed = PyFunction_Check(call->grid) && PyFunction_GET_CODE(call->grid) == node->grid_code;
  PyObject *reads = Py_NewRef(is_analyzed ? node->grid_reads : Py_None);
  PyObject *meta = reads == Py_None ? every_argument(node, call) : only_arguments(node, call, reads);
  PyObject *grid = meta ? PyObject_CallOneArg(call->grid, meta) : NULL;
  Py_XDECREF(meta);
  Py_DECREF(reads);
  return grid;
}

/* The fields of `GridFormula` in launch/layers.py. */
enum { CODE, RANK, NUMBERS, ARGUMENT_NAMES };

/* `by_name` has the arguments, or else their positions in `bound`. */
static PyObject *grid_from(PyObject *formula, PyObject *by_name, PyObject **bound) {
  PyObject **fields = PySequence_Fast_ITEMS(formula);
  Py_ssize_t known = PyTuple_GET_SIZE(fields[NUMBERS]), count = known + PyTuple_GET_SIZE(fields[ARGUMENT_NAMES]);
  int64_t inputs[count + 1];
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *value = i < known ? Py_NewRef(PyTuple_GET_ITEM(fields[NUMBERS], i))
                                : PyObject_GetItem(by_name, PyTuple_GET_ITEM(fields[ARGUMENT_NAMES], i - known));
    if (value) inputs[i] = PyLong_AsLongLong(bound && i >= known ? bound[PyLong_AsSsize_t(value)] : value);
    Py_XDECREF(value);
    if (!value || (inputs[i] == -1 && PyErr_Occurred())) return NULL;
  }
  PyObject *grid = evaluate_program(fields[CODE], PyLong_AsSsize_t(fields[RANK]), inputs, count);
  return grid || PyErr_Occurred() ? grid : PyErr_Format(PyExc_ArithmeticError, "A grid overflows or divides by 0.");
}

/* evaluate_formula(formula, arguments) */
PyObject *evaluate_formula(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count != 2 || !is_formula(args[0])) return PyErr_Format(PyExc_TypeError, "expected a formula and a dict");
  return grid_from(args[0], args[1], NULL);
}

int find_grid(Node *node, Entry *entry, Call *call, long out[3]) {
  if (PyTuple_CheckExact(call->grid) && read_plain_grid(call->grid, entry->limits, out)) return 0;
  if (PyFunction_Check(call->grid)) {
    PyObject *code = PyFunction_GET_CODE(call->grid);
    if (code != node->grid_code && analyze(node, code) < 0) return -1;
    if (code == node->grid_code && run_steps(node->grid_steps, call->grid, call, entry->limits, out)) return 0;
  }
  PyObject *grid = is_formula(call->grid)         ? grid_from(call->grid, node->positions, call->bound)
                   : PyCallable_Check(call->grid) ? call_grid_function(node, call)
                                                  : Py_NewRef(call->grid);
  if (grid && !read_plain_grid(grid, entry->limits, out)) {
    Py_SETREF(grid, PyObject_CallMethod((PyObject *)node, "checked_grid", "O(lll)", grid, entry->limits[0],
                                        entry->limits[1], entry->limits[2]));
    if (grid && !PyArg_ParseTuple(grid, "lll", &out[0], &out[1], &out[2])) Py_CLEAR(grid);
  }
  if (!grid) return -1;
  Py_DECREF(grid);
  return 0;
}

static ternaryfunc divide_in_python;

static PyObject *divide(PyObject *self, PyObject *args, PyObject *kwargs) {
  if (!kwargs && PyTuple_GET_SIZE(args) == 2 && PyLong_CheckExact(PyTuple_GET_ITEM(args, 0)) &&
      PyLong_CheckExact(PyTuple_GET_ITEM(args, 1))) {
    int overflow; /* an overflow returns -1 */
    long x = PyLong_AsLongAndOverflow(PyTuple_GET_ITEM(args, 0), &overflow);
    long y = PyLong_AsLongAndOverflow(PyTuple_GET_ITEM(args, 1), &overflow);
    if (x >= 0 && y > 0) return PyLong_FromLong(x / y + (x % y != 0));
  }
  return divide_in_python(self, args, kwargs);
}

/* Answers `cdiv` of two ints without a Python frame. The class keeps its `__call__`, which Dynamo traces. */
PyObject *divide_natively(PyObject *module, PyObject *type) {
  if (!PyType_Check(type) || !((PyTypeObject *)type)->tp_call)
    return PyErr_Format(PyExc_TypeError, "expected a class with __call__");
  if (!divide_in_python) divide_in_python = ((PyTypeObject *)type)->tp_call;
  ((PyTypeObject *)type)->tp_call = divide;
  Py_RETURN_NONE;
}
