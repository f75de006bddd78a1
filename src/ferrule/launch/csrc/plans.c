/* Runs a launch plan: a list of calls, whose arguments are constants, operands, numbers and earlier results. */
#include "native.h"

#include <stddef.h>

/* The low bits of a reference, as in launch/plans.py. The rest is an index. */
enum Source { CONSTANT, OPERAND, NUMBER, RESULT, SOURCE_COUNT };

typedef struct Step {
  const int32_t *references; /* the function, the positional arguments, then the keywords' values */
  Py_ssize_t count;
  PyObject *keywords;  /* or NULL */
  Py_ssize_t last_use; /* the last step that reads its result, after which a temporary's memory is free again */
  Tail tail;
} Step;

_Thread_local PyObject *versioned_by_caller;

static inline PyObject *value_at(PyObject *const *const *sources, int32_t reference) {
  return sources[reference % SOURCE_COUNT][reference / SOURCE_COUNT];
}

int conditions_hold(Plan *plan) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(plan->conditions); i++) {
    PyObject *condition = PyTuple_GET_ITEM(plan->conditions, i);
    PyObject *answer = PyObject_CallNoArgs(PyTuple_GET_ITEM(condition, 0));
    int same = answer ? PyObject_RichCompareBool(answer, PyTuple_GET_ITEM(condition, 1), Py_EQ) : -1;
    Py_XDECREF(answer);
    if (same != 1) return same;
  }
  return 1;
}

/* With None for its function, a step makes a tuple. */
static PyObject *run_step(Step *step, PyObject *const *const *sources) {
  PyObject *values[step->count];
  for (Py_ssize_t i = 0; i < step->count; i++) values[i] = value_at(sources, step->references[i]);
  Py_ssize_t count = step->count - 1 - (step->keywords ? PyTuple_GET_SIZE(step->keywords) : 0);
  if (values[0] == Py_None) return tuple_of(values + 1, count);
  return launch_with_tail(values[0], values + 1, count, step->keywords, &step->tail);
}

static int advance_version(PyObject *tensor) {
  if (tensor == versioned_by_caller) return 0;
  PyObject *advance = accessors_of(Py_TYPE(tensor)) ? hooks.advance_versions : hooks.advance_unread;
  PyObject *written = PyErr_Occurred() ? NULL : PyTuple_Pack(1, tensor);
  PyObject *ignored = written ? PyObject_CallOneArg(advance, written) : NULL;
  Py_XDECREF(written);
  Py_XDECREF(ignored);
  return ignored ? 0 : -1;
}

/* `numbers` holds a general plan's sizes for these operands, and is NULL for any other plan. */
PyObject *run_plan(Plan *plan, PyObject *const *operands, PyObject *numbers) {
  PyObject *results[plan->step_count + 1];
  PyObject *const *sources[] = {PySequence_Fast_ITEMS(plan->constants), operands,
                                numbers ? PySequence_Fast_ITEMS(numbers) : NULL, results};
  Py_ssize_t done = 0;
  for (Step *step = plan->steps; done < plan->step_count && (results[done] = run_step(step, sources)); step++, done++)
    for (const int32_t *each = step->references; each < step->references + step->count; each++)
      if (*each % SOURCE_COUNT == RESULT && plan->steps[*each / SOURCE_COUNT].last_use == done)
        Py_CLEAR(results[*each / SOURCE_COUNT]);
  PyObject *result = done == plan->step_count ? Py_NewRef(value_at(sources, plan->result)) : NULL;
  for (Py_ssize_t i = 0; result && i < PyTuple_GET_SIZE(plan->written); i++)
    if (advance_version(operands[PyLong_AsSsize_t(PyTuple_GET_ITEM(plan->written, i))]) < 0) Py_CLEAR(result);
  while (done--) Py_XDECREF(results[done]);
  return result;
}

static PyObject *plan_call(PyObject *self, PyObject *const *operands, size_t flagged_count, PyObject *keywords) {
  Plan *plan = (Plan *)self;
  if (keywords || PyVectorcall_NARGS(flagged_count) != plan->operand_count || plan->number_count)
    return PyErr_Format(PyExc_TypeError, "expected %zd operands, for a plan with fixed sizes", plan->operand_count);
  return run_plan(plan, operands, NULL);
}

/* A plan binds as a function does, so that it can be a class's method. */
static PyObject *plan_get(PyObject *self, PyObject *instance, PyObject *type) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static bool is_deeply_immutable(PyObject *value) {
  if (!PyTuple_Check(value)) return is_immutable(value);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++)
    if (!is_deeply_immutable(PyTuple_GET_ITEM(value, i))) return false;
  return true;
}

/* Finds the longest run of constant positional arguments, whose part of the key is cached. */
static void find_tail(Step *step, PyObject *constants) {
  Py_ssize_t count = step->count - 1 - (step->keywords ? PyTuple_GET_SIZE(step->keywords) : 0);
  for (Py_ssize_t start = 0, i = 0; i < count; i++) {
    int32_t reference = step->references[1 + i];
    if (reference % SOURCE_COUNT != CONSTANT ||
        !is_deeply_immutable(PyTuple_GET_ITEM(constants, reference / SOURCE_COUNT)))
      start = i + 1;
    else if (i + 1 - start > step->tail.end - step->tail.start)
      step->tail.start = start, step->tail.end = i + 1;
  }
}

#define PLAN_REFERENCES(each) \
  each(self->listing); each(self->constants); each(self->written); each(self->conditions); each(self->program); \
  each(self->refusals); \
  for (Step *step = self->steps; step < self->steps + self->step_count; step++) { \
    each(step->tail.kinds); each(step->tail.binary); \
  }

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
  Plan given, *self;
  if (!PyArg_ParseTuple(args, "nO!O!iO!O!SnO!", &given.operand_count, &PyTuple_Type, &given.listing, &PyTuple_Type,
                        &given.constants, &given.result, &PyTuple_Type, &given.written, &PyTuple_Type,
                        &given.conditions, &given.program, &given.number_count, &PyTuple_Type, &given.refusals) ||
      !(self = (Plan *)type->tp_alloc(type, 0)))
    return NULL;
  self->vectorcall = plan_call;
  self->operand_count = given.operand_count, self->number_count = given.number_count, self->result = given.result;
#define TAKE(field) self->field = Py_NewRef(given.field)
  TAKE(listing), TAKE(constants), TAKE(written), TAKE(conditions), TAKE(program), TAKE(refusals);
  if (!(self->steps = PyMem_Calloc(PyTuple_GET_SIZE(self->listing) + 1, sizeof(Step))))
    return Py_DECREF(self), PyErr_NoMemory();
  for (; self->step_count < PyTuple_GET_SIZE(self->listing); self->step_count++) {
    Step *step = &self->steps[self->step_count];
    PyObject *references, *keywords;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(self->listing, self->step_count), "SO!p", &references, &PyTuple_Type,
                          &keywords, &step->tail.by_config))
      return Py_DECREF(self), NULL;
    step->references = (const int32_t *)PyBytes_AS_STRING(references);
    step->count = PyBytes_GET_SIZE(references) / sizeof(int32_t);
    step->keywords = PyTuple_GET_SIZE(keywords) ? keywords : NULL;
    find_tail(step, self->constants);
    for (const int32_t *each = step->references; each < step->references + step->count; each++)
      if (*each % SOURCE_COUNT == RESULT) self->steps[*each / SOURCE_COUNT].last_use = self->step_count;
  }
  if (self->result % SOURCE_COUNT == RESULT) self->steps[self->result / SOURCE_COUNT].last_use = self->step_count;
  return (PyObject *)self;
}

static int plan_traverse(Plan *self, visitproc visit, void *arg) {
  PLAN_REFERENCES(Py_VISIT);
  return 0;
}

static void plan_dealloc(Plan *self) {
  PyObject_GC_UnTrack(self);
  PLAN_REFERENCES(Py_CLEAR);
  for (Py_ssize_t i = 0; i < self->step_count; i++) PyMem_Free(self->steps[i].tail.numbers);
  PyMem_Free(self->steps);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ferrule.launch._native.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Plan, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = plan_get,
    .tp_new = plan_new,
    .tp_traverse = (traverseproc)plan_traverse,
    .tp_dealloc = (destructor)plan_dealloc,
};
