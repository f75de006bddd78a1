/* Reads the operands of a call over lists: their layouts, which select a plan, and their addresses, which fill it. */
#include "native.h"

enum { FLAG_NEGATED = 1, FLAG_TRACKED = 2, FLAG_INFERENCE = 4 };
enum { TAG_SAME = TAG_TEXT + 1, TAG_LIST };

typedef struct {
  uint8_t *bytes;
  size_t size, room;
  bool gradients, inference; /* whether these matter: each costs a call into torch for every tensor */
} Key;

/* Seven bits to a byte. The key of a thousand tensors is hashed on every call, so it pays to keep it short. */
static int put(Key *key, uint64_t number) {
  if (key->size + 10 > key->room) {
    uint8_t *larger = PyMem_Realloc(key->bytes, key->room = 2 * key->room + 4096);
    if (!larger) return PyErr_NoMemory(), FAILED;
    key->bytes = larger;
  }
  for (; number >= 0x80; number >>= 7) key->bytes[key->size++] = number | 0x80;
  key->bytes[key->size++] = number;
  return DONE;
}

/* `answer` is a new reference to a bool, or NULL. */
static int note(PyObject *answer, int flag, int *flags) {
  if (!answer) return decline_on_error();
  if (answer == Py_True) *flags |= flag;
  Py_DECREF(answer);
  return DONE;
}

static int put_tensor(Key *key, const Accessors *get, PyObject *tensor, uint64_t *address, int *flags) {
  void *handle = (char *)tensor + get->offset;
  Reading reading;
  int32_t dtype;
  int64_t rank, *sizes, *strides, first, available, last = 0;
  bool empty = false;
  TRY(read_tensor(get, tensor, &reading));
  if (get->dtype(handle, &dtype) || get->rank(handle, &rank) || get->sizes(handle, &sizes) ||
      get->strides(handle, &strides) || get->storage_offset(handle, &first) || get->storage_size(handle, &available))
    return DECLINED;
  TRY(put(key, reading.word & ~ALIGNED));
  TRY(put(key, rank));
  for (int64_t axis = 0; axis < rank; axis++) {
    TRY(put(key, sizes[axis]));
    TRY(put(key, strides[axis]));
    last += (sizes[axis] - 1) * strides[axis];
    empty |= !sizes[axis];
  }
  /* Its storage was freed under it, or it is a meta tensor. */
  if (!empty && (!reading.address || (first + last + 1) * (int64_t)get->element_size(dtype) > available))
    return DECLINED;
  *address = reading.address;
  if (key->gradients) TRY(note(PyObject_GetAttr(tensor, name.requires_grad), FLAG_TRACKED, flags));
  return note(PyObject_CallMethodNoArgs(tensor, name.is_neg), FLAG_NEGATED, flags);
}

static PyObject *element(PyObject *operand, Py_ssize_t item) {
  return PyTuple_CheckExact(operand) ? PyTuple_GET_ITEM(operand, item) : operand;
}

/* `addresses` starts at this item in the first operand's row. A number counts by its type alone. */
static int put_cell(Key *key, PyObject **operands, Py_ssize_t position, Py_ssize_t item, bool written,
                    uint64_t *addresses, Py_ssize_t length) {
  PyObject *value = element(operands[position], item);
  if (value == Py_None) return put(key, TAG_NONE);
  if (PyBool_Check(value)) return put(key, TAG_BOOL);
  if (PyFloat_CheckExact(value)) return put(key, TAG_FLOAT);
  if (PyLong_CheckExact(value)) {
    int overflow;
    PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow ? DECLINED : put(key, TAG_I64);
  }
  int flags = 0;
  Py_ssize_t earlier = 0;
  while (earlier < position && element(operands[earlier], item) != value) earlier++;
  if (earlier < position) { /* in place */
    addresses[position * length] = addresses[earlier * length];
    TRY(put(key, WORD(TAG_SAME, earlier)));
  } else {
    const Accessors *accessors = accessors_of(Py_TYPE(value));
    if (!accessors) return PyErr_Occurred() ? FAILED : DECLINED;
    TRY(put_tensor(key, accessors, value, &addresses[position * length], &flags));
  }
  if (written && key->inference)
    TRY(note(PyObject_CallMethodNoArgs(value, name.is_inference), FLAG_INFERENCE, &flags));
  return put(key, flags);
}

static int put_operands(Key *key, PyObject *all, Py_ssize_t inputs, uint64_t *addresses, Py_ssize_t length) {
  PyObject **operands = PySequence_Fast_ITEMS(all);
  Py_ssize_t count = PyTuple_GET_SIZE(all);
  TRY(check_interceptors());
  TRY(put(key, length));
  for (Py_ssize_t position = 0; position < count; position++) {
    bool listed = PyTuple_CheckExact(operands[position]);
    if (listed && PyTuple_GET_SIZE(operands[position]) != length) return DECLINED;
    TRY(put(key, listed ? TAG_LIST : TAG_ABSENT));
  }
  for (Py_ssize_t item = 0; item < length; item++)
    for (Py_ssize_t position = 0; position < count; position++) {
      if (item && !PyTuple_CheckExact(operands[position]))
        addresses[position * length + item] = addresses[position * length];
      else
        TRY(put_cell(key, operands, position, item, position >= inputs, addresses + item, length));
    }
  return DONE;
}

/* read_lists(operands, inputs, length, gradients, inference). An operand is a tuple, or a value that all items share.
 * Answers None, or (key, addresses): a row of 64-bit words for each operand, with 0 for what is not a tensor. */
PyObject *read_lists(PyObject *module, PyObject *args) {
  PyObject *operands, *result = NULL;
  Py_ssize_t inputs, length;
  int gradients, inference;
  if (!PyArg_ParseTuple(args, "O!nnpp", &PyTuple_Type, &operands, &inputs, &length, &gradients, &inference))
    return NULL;
  PyObject *addresses = PyBytes_FromStringAndSize(NULL, PyTuple_GET_SIZE(operands) * length * sizeof(uint64_t));
  if (!addresses) return NULL;
  memset(PyBytes_AS_STRING(addresses), 0, PyBytes_GET_SIZE(addresses));
  Key key = {.gradients = gradients, .inference = inference};
  int status = put_operands(&key, operands, inputs, (uint64_t *)PyBytes_AS_STRING(addresses), length);
  if (status == DONE) result = Py_BuildValue("y#O", key.bytes, (Py_ssize_t)key.size, addresses);
  else if (status == DECLINED) result = Py_NewRef(Py_None);
  PyMem_Free(key.bytes);
  Py_DECREF(addresses);
  return result;
}
