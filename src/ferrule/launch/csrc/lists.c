/* Reads a foreach call's operands: their layouts, which select a plan, and their addresses, which fill its table. */
#include "native.h"

typedef struct {
  uint8_t *bytes;
  size_t size, room;
  bool gradients, inference; /* whether to read these flags from every tensor */
} Key;

/* Appends a varint. The key of a thousand tensors is hashed on every call, so it pays to keep it short. */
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

static int put_tensor(Key *key, const Accessors *get, PyObject *tensor, uint64_t *address) {
  Layout layout;
  TRY(read_layout(get, tensor, &layout));
  if (!layout.empty && !(layout.reading.address && layout.fits)) return DECLINED; /* a meta tensor has no address */
  *address = layout.reading.address;
  TRY(put(key, layout.reading.word & ~ALIGNED));
  TRY(put(key, layout.rank));
  for (int64_t axis = 0; axis < layout.rank; axis++) {
    TRY(put(key, layout.sizes[axis]));
    TRY(put(key, layout.strides[axis]));
  }
  bool negated, tracked = false;
  TRY(read_negated(get, tensor, &negated));
  if (key->gradients) TRY(read_flag(PyObject_GetAttr(tensor, name.requires_grad), &tracked));
  return put(key, tracked | negated << 1);
}

static PyObject *element(PyObject *operand, Py_ssize_t item) {
  return PyTuple_CheckExact(operand) ? PyTuple_GET_ITEM(operand, item) : operand;
}

/* `addresses` starts at this item in the first operand's row. */
static int put_cell(Key *key, PyObject **operands, Py_ssize_t position, Py_ssize_t item, bool written,
                    uint64_t *addresses, Py_ssize_t length) {
  PyObject *value = element(operands[position], item);
  enum Tag tag = tag_of_number(value);
  if (tag != TAG_ABSENT) return put(key, tag);
  const Accessors *get = accessors_of(Py_TYPE(value));
  if (!get) return PyErr_Occurred() ? FAILED : DECLINED;
  bool inference = false;
  if (written && key->inference) TRY(read_inference(get, value, &inference));
  Py_ssize_t earlier = 0;
  while (earlier < position && element(operands[earlier], item) != value) earlier++;
  if (earlier < position) { /* in place */
    addresses[position * length] = addresses[earlier * length];
    TRY(put(key, WORD(TAG_SAME, earlier)));
  } else {
    TRY(put_tensor(key, get, value, &addresses[position * length]));
  }
  return written ? put(key, inference) : DONE;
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
 * Returns None, or (key, addresses): a row of 64-bit words for each operand, with 0 for a non-tensor. */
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
