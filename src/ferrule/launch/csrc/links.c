/* Shortcuts through a stack of layers: from a layer to its node, and from a config entry to its binary entry.
 *
 * A tuner's key covers every argument that the caller passed, and its config fixes the rest, so the jit function
 * beneath would compute the same key each time. If the rest adds no kernel parameter, the launch also reuses the
 * parameters that the tuner packed.
 */
#include "native.h"

enum { CACHED_LAYERS = 251 };
static CachedLayer cached_layers[CACHED_LAYERS];

static inline CachedLayer *slot_of(PyObject *layer) { return &cached_layers[(uintptr_t)layer / 16 % CACHED_LAYERS]; }

/* The version of the layer's dict, or 0 if edits cannot be detected. No two dicts ever have the same version. */
static inline uint64_t attributes_version(PyObject *layer) {
#if PY_VERSION_HEX < 0x030D0000
  PyObject **dict = _PyObject_GetDictPtr(layer);
  if (dict && *dict) return dict_version(*dict);
#endif
  return 0;
}

/* The cached lookup of a layer, or NULL if the layer or its class has changed. Valid until Python code next runs. */
const CachedLayer *cached_layer(PyObject *layer) {
  CachedLayer *seen = slot_of(layer);
  bool same = seen->layer == layer && seen->type_version == Py_TYPE(layer)->tp_version_tag &&
              seen->dict_version == attributes_version(layer);
  return same ? seen : NULL;
}

/* Caches a layer's lookup, unless an attribute is computed or the instance overrides `run`. */
void cache_layer(PyObject *layer, Node *node, enum Role role) {
  PyTypeObject *type = Py_TYPE(layer);
  uint64_t version = type->tp_getattro == PyObject_GenericGetAttr ? attributes_version(layer) : 0;
  if (!version || _PyType_Lookup(type, name.fn) || _PyType_Lookup(type, name._ferrule_node)) return;
  PyObject *dict = *_PyObject_GetDictPtr(layer), *run = _PyType_Lookup(type, name.run);
  PyObject *found = run && PyFunction_Check(run) ? PyDict_GetItem(hooks.roles, run) : NULL;
  bool sets_plainly = type->tp_setattro == PyObject_GenericSetAttr && !_PyType_Lookup(type, name.best_config);
  PyObject *best_config = sets_plainly ? PyDict_GetItem(dict, name.best_config) : NULL;
  if (found && PyLong_AsLong(found) == role && type->tp_version_tag && !PyDict_GetItem(dict, name.run) &&
      PyDict_GetItem(dict, name._ferrule_node) == (PyObject *)node)
    *slot_of(layer) =
        (CachedLayer){layer, PyDict_GetItem(dict, name.fn), best_config, node, role, type->tp_version_tag, version};
}

/* A new reference to the linked binary entry, with the call bound for it, or NULL. The caller has just checked the
 * config's guards. */
Entry *follow_link(Entry *config, Node *node, Call *call) {
  if (config->inner_node != (PyObject *)node) return NULL;
  PyObject *guards = Py_NewRef(config->inner_guards); /* comparing keys may run Python, which may relink */
  bool linked = guards_hold((Entry *)guards) == 1 && guards == config->inner_guards;
  Py_DECREF(guards);
  if (!linked) return NULL;
  for (Py_ssize_t i = call->arg_count; i < PyTuple_GET_SIZE(config->supplied); i++)
    if (!call->bound[i]) call->bound[i] = PyTuple_GET_ITEM(config->supplied, i);
  return (Entry *)Py_NewRef(config->inner_entry);
}

/* Any other value could be edited in place, which only keying it again would notice. */
static bool all_immutable(PyObject *values) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(values); i++)
    if (!is_immutable(PyTuple_GET_ITEM(values, i))) return false;
  return true;
}

static bool same_signature(Node *one, Node *other) {
  return PyObject_RichCompareBool(one->names, other->names, Py_EQ) == 1 &&
         PyObject_RichCompareBool(one->kinds, other->kinds, Py_EQ) == 1;
}

/* Looks the call up in the jit function's table, and links the config to that entry. NULL if there is none. */
Entry *find_and_link(Entry *config, Node *node, Call *call) {
  if (config->inner_node == Py_None || !same_signature(call->described_by, node)) return NULL;
  Py_ssize_t count = PyTuple_GET_SIZE(node->names), packed = call->parameter_count;
  bool absent[MAX_PARAMETERS];
  for (Py_ssize_t i = 0; i < count; i++) absent[i] = !call->bound[i];
  Entry *binary = describe_call(call, node, ROLE_JIT) == DONE ? find_entry(node, call) : NULL;
  PyObject *guards = binary ? guards_beyond(binary, config) : NULL;
  PyObject *supplied = guards ? PyTuple_New(count) : NULL;
  if (!supplied) {
    Py_XDECREF(guards);
    Py_XDECREF(binary);
    return NULL;
  }
  for (Py_ssize_t i = 0; i < count; i++) PyTuple_SET_ITEM(supplied, i, Py_NewRef(absent[i] ? call->bound[i] : Py_None));
  bool linkable = call->parameter_count == packed && all_immutable(supplied) && all_immutable(config->values);
  PyObject *old[] = {config->supplied, config->inner_entry, config->inner_node, config->inner_guards};
  config->inner_guards = guards;
  config->supplied = supplied;
  config->inner_entry = Py_NewRef(binary);
  config->inner_node = Py_NewRef(linkable ? (PyObject *)node : Py_None);
  for (int i = 0; i < 4; i++) Py_XDECREF(old[i]);
  return binary;
}
