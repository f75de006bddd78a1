/* Entries, their guards, and the per-layer table that holds them. */
#include "native.h"

/* A guard is (holder, key, expected) and holds while holder[key] is expected. The holder is a dict, a list or a
 * closure cell. With None for a key, a dict or list must have `expected` items. triton_api/guards.py must agree. */
static int guard_holds(const Guard *guard) {
  PyObject *holder = guard->holder, *found = NULL;
  switch (guard->kind) {
    case GUARD_DICT_SIZE:
      return PyDict_GET_SIZE(holder) == guard->number;
    case GUARD_LIST_SIZE:
      return PyList_GET_SIZE(holder) == guard->number;
    case GUARD_ITEM:
      if (!(found = PyDict_GetItemWithError(holder, guard->key)) && PyErr_Occurred()) return -1;
      break;
    case GUARD_CELL:
      found = PyCell_GET(holder);
      break;
    case GUARD_ELEMENT:
      if ((size_t)guard->number < (size_t)PyList_GET_SIZE(holder)) found = PyList_GET_ITEM(holder, guard->number);
  }
  return (found ? found : hooks.missing) == guard->expected;
}

int guards_hold(Entry *entry) {
  for (Watch *watch = entry->watches, *end = watch + entry->watch_count; watch < end; watch++) {
    uint64_t version = watch->dict ? dict_version(watch->dict) : 0;
    if (version && version == watch->version) continue;
    for (const Guard *guard = watch->first; guard < watch->end; guard++) {
      int holds = guard_holds(guard);
      if (holds != 1) return holds;
    }
    watch->version = version;
  }
  return 1;
}

/* A new reference to the valid entry for the call's key, or NULL, with an exception only on failure. */
Entry *find_entry(Node *node, Call *call) {
  Py_ssize_t size = call->word_count * sizeof(uint64_t);
  Entry *entry = node->last;
  if (!entry || PyBytes_GET_SIZE(entry->key) != size || memcmp(PyBytes_AS_STRING(entry->key), call->words, size)) {
    PyObject *key = key_of(call);
    if (!key) return NULL;
    entry = (Entry *)PyDict_GetItemWithError(node->table, key);
    Py_DECREF(key);
    if (!entry) return NULL;
    Py_INCREF(entry);
    Py_XSETREF(node->last, (Entry *)Py_NewRef(entry));
  } else {
    Py_INCREF(entry);
  }
  if (entry->uses_left == 0 || guards_hold(entry) != 1) {
    Py_DECREF(entry);
    return NULL;
  }
  if (entry->uses_left > 0) entry->uses_left--;
  return entry;
}

/* By identity: two guards with equal keys that are different objects are both checked. */
static int compare_guards(const void *one, const void *other) {
  const Guard *a = one, *b = other;
  if (a->holder != b->holder) return (uintptr_t)a->holder < (uintptr_t)b->holder ? -1 : 1;
  if (a->key != b->key) return (uintptr_t)a->key < (uintptr_t)b->key ? -1 : 1;
  return a->expected == b->expected ? 0 : (uintptr_t)a->expected < (uintptr_t)b->expected ? -1 : 1;
}

static int group_guards(Entry *entry) {
  if (!(entry->watches = PyMem_Calloc(entry->guard_count + 1, sizeof(Watch)))) return PyErr_NoMemory(), -1;
  for (Guard *guard = entry->guards; guard < entry->guards + entry->guard_count; guard++) {
    if (guard == entry->guards || guard[-1].holder != guard->holder)
      entry->watches[entry->watch_count++] = (Watch){PyDict_Check(guard->holder) ? guard->holder : NULL, 0, guard};
    entry->watches[entry->watch_count - 1].end = guard + 1;
  }
  return 0;
}

/* A new entry with only the guards that `checked` lacks. A tuner and its jit function share most guards. */
PyObject *guards_beyond(Entry *entry, Entry *checked) {
  Entry *rest = (Entry *)EntryType.tp_alloc(&EntryType, 0);
  if (!rest) return NULL;
  rest->guard_list = Py_NewRef(entry->guard_list);
  if (!(rest->guards = PyMem_Calloc(entry->guard_count + 1, sizeof(Guard)))) return Py_DECREF(rest), PyErr_NoMemory();
  for (Guard *guard = entry->guards; guard < entry->guards + entry->guard_count; guard++)
    if (!bsearch(guard, checked->guards, checked->guard_count, sizeof(Guard), compare_guards))
      rest->guards[rest->guard_count++] = *guard;
  if (group_guards(rest) < 0) Py_CLEAR(rest);
  return (PyObject *)rest;
}

static int take_guards(Entry *entry) {
  Py_ssize_t count = PyTuple_GET_SIZE(entry->guard_list);
  if (!(entry->guards = PyMem_Calloc(count + 1, sizeof(Guard)))) return PyErr_NoMemory(), -1;
  for (; entry->guard_count < count; entry->guard_count++) {
    Guard *guard = &entry->guards[entry->guard_count];
    PyObject *item = PyTuple_GET_ITEM(entry->guard_list, entry->guard_count);
    if (!PyArg_ParseTuple(item, "OOO", &guard->holder, &guard->key, &guard->expected)) return -1;
    bool sized = guard->key == Py_None;
    if (PyCell_Check(guard->holder)) guard->kind = GUARD_CELL;
    else if (PyDict_Check(guard->holder)) guard->kind = sized ? GUARD_DICT_SIZE : GUARD_ITEM;
    else if (PyList_Check(guard->holder)) guard->kind = sized ? GUARD_LIST_SIZE : GUARD_ELEMENT;
    else return PyErr_SetString(PyExc_TypeError, "a guard watches a dict, a list or a cell"), -1;
    if (guard->kind != GUARD_CELL && guard->kind != GUARD_ITEM)
      guard->number = PyLong_AsSsize_t(sized ? guard->expected : guard->key);
    if (PyErr_Occurred()) return -1;
  }
  qsort(entry->guards, count, sizeof(Guard), compare_guards);
  return group_guards(entry);
}

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
  static char *spelling[] = {"result", "guards", "uses", "names", "values", "pre_hook", "function", "device",
                             "stream_getter", "stream_function", "parameter_count", "threads", "shared", "cluster",
                             "cooperative", "pdl", "limits", "encodings", NULL};
  Entry *entry = (Entry *)type->tp_alloc(type, 0);
  if (!entry) return NULL;
  PyObject *result, *guards, *names = NULL, *values = NULL, *pre_hook = Py_None, *stream_getter = NULL;
  PyObject *encodings = NULL;
  unsigned long long function = 0, stream_function = 0;
  entry->uses_left = -1;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO!|$lO!O!OKiOKiiiipp(lll)S", spelling, &result, &PyTuple_Type,
                                   &guards, &entry->uses_left, &PyTuple_Type, &names, &PyTuple_Type, &values,
                                   &pre_hook, &function, &entry->device, &stream_getter, &stream_function,
                                   &entry->parameter_count, &entry->threads, &entry->shared, &entry->cluster,
                                   &entry->cooperative, &entry->pdl, &entry->limits[0], &entry->limits[1],
                                   &entry->limits[2], &encodings))
    goto failed;
  entry->result = Py_NewRef(result);
  entry->guard_list = Py_NewRef(guards);
  entry->names = Py_XNewRef(names);
  entry->values = Py_XNewRef(values);
  entry->pre_hook = Py_NewRef(pre_hook);
  entry->stream_getter = Py_XNewRef(stream_getter);
  entry->encodings = Py_XNewRef(encodings);
  entry->descriptor_count = encodings ? PyBytes_GET_SIZE(encodings) / sizeof(Encoding) : 0;
  entry->function = (void *)function;
  *(void **)&entry->stream_function = (void *)stream_function;
  if (take_guards(entry) < 0 || !(entry->device_object = PyLong_FromLong(entry->device))) goto failed;
  if (stream_getter && primary_context(entry->device, &entry->context) < 0) goto failed;
  return (PyObject *)entry;
failed:
  Py_DECREF(entry);
  return NULL;
}

#define ENTRY_REFERENCES(each) \
  each(self->key); each(self->result); each(self->guard_list); each(self->names); each(self->values); \
  each(self->pre_hook); each(self->blocks); each(self->inner_node); each(self->inner_entry); each(self->supplied); \
  each(self->inner_guards); each(self->device_object); each(self->stream_getter); each(self->encodings)

static int entry_traverse(Entry *self, visitproc visit, void *arg) {
  ENTRY_REFERENCES(Py_VISIT);
  return 0;
}

static void entry_dealloc(Entry *self) {
  PyObject_GC_UnTrack(self);
  ENTRY_REFERENCES(Py_CLEAR);
  PyMem_Free(self->guards);
  PyMem_Free(self->watches);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject EntryType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ferrule.launch._native.Entry",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = entry_new,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_dealloc = (destructor)entry_dealloc,
};

#define NODE_REFERENCES(each) \
  each(self->names); each(self->positions); each(self->kinds); each(self->defaults); each(self->key_positions); \
  each(self->buckets); each(self->table); each(self->last); each(self->grid_code); each(self->grid_reads); \
  each(self->grid_steps); each(self->grid_meta); each(self->grid_values); each(self->general)

static int node_traverse(Node *self, visitproc visit, void *arg) {
  NODE_REFERENCES(Py_VISIT);
  return 0;
}

static int node_clear(Node *self) {
  self->owner = NULL;
  NODE_REFERENCES(Py_CLEAR);
  return 0;
}

static void node_dealloc(Node *self) {
  PyObject_GC_UnTrack(self);
  node_clear(self);
  Py_TYPE(self)->tp_free(self);
}

static int node_init(Node *self, PyObject *args, PyObject *kwargs) {
  PyObject *owner, *names, *positions, *kinds, *defaults, *key_positions;
  if (!PyArg_ParseTuple(args, "OO!O!SO!nO!", &owner, &PyTuple_Type, &names, &PyDict_Type, &positions, &kinds,
                        &PyTuple_Type, &defaults, &self->positional, &PyTuple_Type, &key_positions))
    return -1;
  node_clear(self);
  self->names = Py_NewRef(names);
  self->positions = Py_NewRef(positions);
  self->kinds = Py_NewRef(kinds);
  self->defaults = Py_NewRef(defaults);
  self->key_positions = Py_NewRef(key_positions);
  if (!(self->buckets = PyTuple_New(0)) || !(self->table = PyDict_New()) || !(self->general = PyDict_New())) return -1;
  self->owner = owner;
  return 0;
}

static PyObject *node_forget(Node *self, PyObject *unused) {
  Py_CLEAR(self->last);
  PyDict_Clear(self->table);
  Py_RETURN_NONE;
}

static PyObject *node_keep(Node *self, PyObject *args) {
  PyObject *key;
  Entry *entry;
  if (!PyArg_ParseTuple(args, "SO!", &key, &EntryType, &entry)) return NULL;
  Py_XSETREF(entry->key, Py_NewRef(key));
  if (PyDict_SetItem(self->table, key, (PyObject *)entry) < 0) return NULL;
  Py_XSETREF(self->last, (Entry *)Py_NewRef(entry));
  Py_RETURN_NONE;
}

static PyObject *node_set_buckets(Node *self, PyObject *args) {
  PyObject *buckets;
  if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &buckets)) return NULL;
  Py_SETREF(self->buckets, Py_NewRef(buckets));
  return node_forget(self, NULL);
}

static PyObject *node_key_gradients(Node *self, PyObject *unused) {
  self->with_gradients = true;
  return node_forget(self, NULL);
}

static PyObject *node_key_alignment(Node *self, PyObject *unused) {
  self->with_alignment = true;
  return node_forget(self, NULL);
}

static PyObject *node_key_constants(Node *self, PyObject *unused) {
  self->with_constants = true;
  return node_forget(self, NULL);
}

static PyObject *node_general(Node *self, PyObject *unused) { return Py_NewRef(self->general); }

static PyObject *node_has(Node *self, PyObject *key) {
  int found = PyDict_Contains(self->table, key);
  return found < 0 ? NULL : PyBool_FromLong(found);
}

static PyObject *node_size(Node *self, PyObject *unused) { return PyLong_FromSsize_t(PyDict_GET_SIZE(self->table)); }

static PyObject *node_serves(Node *self, PyObject *layer) { return PyBool_FromLong(self->owner == layer); }

static PyMethodDef node_methods[] = {
    {"keep", (PyCFunction)node_keep, METH_VARARGS},
    {"forget", (PyCFunction)node_forget, METH_NOARGS},
    {"set_buckets", (PyCFunction)node_set_buckets, METH_VARARGS},
    {"key_gradients", (PyCFunction)node_key_gradients, METH_NOARGS},
    {"key_alignment", (PyCFunction)node_key_alignment, METH_NOARGS},
    {"key_constants", (PyCFunction)node_key_constants, METH_NOARGS},
    {"general", (PyCFunction)node_general, METH_NOARGS},
    {"has", (PyCFunction)node_has, METH_O},
    {"size", (PyCFunction)node_size, METH_NOARGS},
    {"serves", (PyCFunction)node_serves, METH_O},
    {NULL},
};

PyTypeObject NodeType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ferrule.launch._native.Node",
    .tp_basicsize = sizeof(Node),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)node_init,
    .tp_methods = node_methods,
    .tp_traverse = (traverseproc)node_traverse,
    .tp_clear = (inquiry)node_clear,
    .tp_dealloc = (destructor)node_dealloc,
};
