/* Reads tensors through torch's stable C interface, whose functions launch/tensors.py finds at run time. */
#include "native.h"

enum { SLOTS = 8 };
static struct { PyTypeObject *type; PyObject *table; } known[SLOTS];
struct TensorClass latest_class;

const Accessors *accessors_of(PyTypeObject *type) {
  static unsigned next;
  int slot = 0;
  while (slot < SLOTS && known[slot].type != type) slot++;
  if (slot == SLOTS) {
    PyObject *table = PyObject_CallOneArg(hooks.accessors, (PyObject *)type);
    if (!table) return NULL;
    slot = next++ % SLOTS;
    PyObject *evicted[] = {(PyObject *)known[slot].type, known[slot].table};
    known[slot].type = (PyTypeObject *)Py_NewRef(type);
    known[slot].table = table;
    latest_class.type = NULL;
    Py_XDECREF(evicted[1]);
    Py_XDECREF(evicted[0]);
  }
  PyObject *table = known[slot].table;
  bool usable = PyBytes_Check(table) && PyBytes_GET_SIZE(table) == sizeof(Accessors);
  if (!usable) return NULL;
  latest_class = (struct TensorClass){type, (const Accessors *)PyBytes_AS_STRING(table)};
  return latest_class.accessors;
}

int read_tensor(const Accessors *get, PyObject *tensor, Reading *reading) {
  void *handle = (char *)tensor + get->offset, *data;
  int32_t dtype, device_type, device_index;
  if (get->data(handle, &data) || get->dtype(handle, &dtype) || get->device_type(handle, &device_type) ||
      get->device_index(handle, &device_index))
    return DECLINED;
  uint64_t place = (uint8_t)device_type | (uint64_t)(uint16_t)device_index << 8;
  reading->address = (uint64_t)data;
  reading->word = WORD(TAG_TENSOR, (uint16_t)dtype | place << 16) | (reading->address % 16 ? 0 : ALIGNED) |
                  (data ? 0 : NULL_POINTER);
  return DONE;
}

/* Of a tensor, or of any other object that has `data_ptr`. */
int read_address(PyObject *value, uint64_t *address) {
  const Accessors *get = accessors_of(Py_TYPE(value));
  if (get && !get->data((char *)value + get->offset, (void **)address)) return DONE;
  PyObject *number = PyErr_Occurred() ? NULL : PyObject_CallMethodNoArgs(value, name.data_ptr);
  if (number) *address = PyLong_AsUnsignedLongLong(number);
  Py_XDECREF(number);
  return PyErr_Occurred() ? FAILED : DONE;
}

int read_layout(const Accessors *get, PyObject *tensor, Layout *layout) {
  void *handle = (char *)tensor + get->offset;
  int64_t first, available, last = 0;
  TRY(read_tensor(get, tensor, &layout->reading));
  if (get->rank(handle, &layout->rank) || get->sizes(handle, &layout->sizes) ||
      get->strides(handle, &layout->strides) || get->storage_offset(handle, &first) ||
      get->storage_size(handle, &available))
    return DECLINED;
  layout->empty = false;
  for (int64_t axis = 0; axis < layout->rank; axis++) {
    last += (layout->sizes[axis] - 1) * layout->strides[axis];
    layout->empty |= !layout->sizes[axis];
  }
  int64_t size = get->element_size((uint16_t)(layout->reading.word >> 8));
  layout->bytes = (last + 1) * size;
  layout->fits = first * size + layout->bytes <= available;
  return DONE;
}

/* `answer` is a new reference to a bool, or NULL. */
int read_flag(PyObject *answer, bool *flag) {
  *flag = answer == Py_True;
  if (!answer) return decline_on_error();
  Py_DECREF(answer);
  return DONE;
}

/* The stable interface lacks the next two flags, and torch's methods for them release the GIL, which is slow. */
static uint64_t dispatch_keys(const Accessors *get, PyObject *tensor) {
  char *implementation = *(char **)((char *)tensor + get->offset);
  return *(uint64_t *)(implementation + get->keys_offset);
}

int read_negated(const Accessors *get, PyObject *tensor, bool *flag) {
  if (!get->keys_offset) return read_flag(PyObject_CallMethodNoArgs(tensor, name.is_neg), flag);
  *flag = dispatch_keys(get, tensor) & get->negative_key;
  return DONE;
}

/* `get` may be NULL. */
int read_inference(const Accessors *get, PyObject *tensor, bool *flag) {
  if (!get || !get->keys_offset) return read_flag(PyObject_CallMethodNoArgs(tensor, name.is_inference), flag);
  *flag = !(dispatch_keys(get, tensor) & get->versioned_key);
  return DONE;
}
