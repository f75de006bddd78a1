/* Defines the module. No other file calls into this one. */
#include "native.h"

static PyObject *configure(PyObject *module, PyObject *args, PyObject *kwargs) {
  static char *spelling[] = {"missing", "roles", "attach", "accessors", "read_object", "constant_token",
                             "known_tokens", "current_device", "deterministic", "interceptors",
                             "grad_enabled", "advance_versions", "advance_unread", "descriptor_type",
                             "formula_type", "cdiv", "stock_cdiv", NULL};
  Hooks given;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO!OOOOO!OOO!OOOOOOO", spelling, &given.missing, &PyDict_Type,
                                   &given.roles, &given.attach, &given.accessors, &given.read_object,
                                   &given.constant_token, &PyDict_Type, &given.known_tokens, &given.current_device,
                                   &given.deterministic, &PyTuple_Type, &given.interceptors, &given.grad_enabled,
                                   &given.advance_versions, &given.advance_unread, &given.descriptor_type,
                                   &given.formula_type, &given.cdiv, &given.stock_cdiv))
    return NULL;
  for (PyObject **hook = (PyObject **)&given; hook < (PyObject **)(&given + 1); hook++) Py_INCREF(*hook);
  hooks = given;
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"run", run_layer, METH_VARARGS},
    {"configure", (PyCFunction)(void (*)(void))configure, METH_VARARGS | METH_KEYWORDS},
    {"descriptor", (PyCFunction)(void (*)(void))make_descriptor, METH_FASTCALL | METH_KEYWORDS},
    {"evaluate_formula", (PyCFunction)(void (*)(void))evaluate_formula, METH_FASTCALL},
    {"log_bucket", (PyCFunction)(void (*)(void))log_bucket, METH_FASTCALL},
    {"run_operands", (PyCFunction)(void (*)(void))run_operands, METH_FASTCALL},
    {"run_tiles", (PyCFunction)(void (*)(void))run_tiles, METH_FASTCALL},
    {"call_natively", call_natively, METH_O},
    {"switch_natively", switch_natively, METH_O},
    {"run_lists", run_lists, METH_VARARGS},
    {"run_chosen", run_chosen, METH_VARARGS},
    {"choose_natively", choose_natively, METH_O},
    {"configure_choices", configure_choices, METH_VARARGS},
    {"divide_natively", divide_natively, METH_O},
    {"watch_crashes", watch_crashes, METH_O},
    {"watch_stops", watch_stops, METH_NOARGS},
    {NULL},
};

/* A slot wrapper of `object`. Any class that takes it as __getitem__ gets `with_grid` itself for its subscript slot. */
static PyObject *subscript_wrapper(void) {
  PyObject *model = PyObject_GetAttrString((PyObject *)&PyDictProxy_Type, "__getitem__");
  if (!model) return NULL;
  PyObject *wrapper = PyDescr_NewWrapper(&PyBaseObject_Type, ((PyWrapperDescrObject *)model)->d_base, with_grid);
  Py_DECREF(model);
  return wrapper;
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ferrule.launch._native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) {
#define INTERN(text) if (!(name.text = PyUnicode_InternFromString(#text))) return NULL;
  NAMES(INTERN)
  PyObject *module = PyModule_Create(&definition);
  PyObject *method = module ? subscript_wrapper() : NULL;
  if (!method || PyModule_AddObjectRef(module, "with_grid", method) < 0 || PyType_Ready(&LaunchType) < 0 ||
      PyModule_AddType(module, &EntryType) < 0 || PyModule_AddType(module, &NodeType) < 0 ||
      PyModule_AddType(module, &RouteType) < 0 || PyModule_AddType(module, &PlanType) < 0 ||
      PyModule_AddType(module, &OperatorType) < 0 || PyModule_AddIntMacro(module, MAX_ENTRIES) < 0)
    Py_CLEAR(module);
  Py_XDECREF(method);
  return module;
}
