/* A foreach call's fast path. The operands' layouts select a launch plan, and their addresses fill its tables. */
#include "native.h"

typedef struct {
  uint8_t *bytes;
  size_t size, room;
  int gradients, inference; /* whether to read these flags from every tensor */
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

static int put_constant_operand(Key *key, PyObject *value) {
  Call call;
  call.word_count = 0;
  TRY(put_option(&call, value));
  for (Py_ssize_t i = 0; i < call.word_count; i++) TRY(put(key, call.words[i]));
  return DONE;
}

static int put_operands(Key *key, Node *node, PyObject **operands, uint64_t *addresses, Py_ssize_t length) {
  Py_ssize_t count = PyTuple_GET_SIZE(node->names);
  PyObject *data[count]; /* the operands, with None for each constant */
  TRY(check_interceptors());
  TRY(put(key, length));
  for (Py_ssize_t position = 0; position < count; position++) {
    bool is_constant = PyBytes_AS_STRING(node->kinds)[position] == KIND_CONSTEXPR;
    bool listed = PyTuple_CheckExact(data[position] = is_constant ? Py_None : operands[position]);
    if (listed && PyTuple_GET_SIZE(data[position]) != length) return DECLINED;
    TRY(is_constant ? put_constant_operand(key, operands[position]) : put(key, listed ? TAG_LIST : TAG_ABSENT));
  }
  for (Py_ssize_t item = 0; item < length; item++)
    for (Py_ssize_t position = 0; position < count; position++) {
      if (item && !PyTuple_CheckExact(data[position]))
        addresses[position * length + item] = addresses[position * length];
      else
        TRY(put_cell(key, data, position, item, position >= node->positional, addresses + item, length));
    }
  return DONE;
}

/* run_lists(node, operands, length, gradients, inference). An operand is a tuple, or a value that all items share.
 * The plan takes the operands and then their addresses: a row of 64-bit words for each, with 0 for a non-tensor. */
PyObject *run_lists(PyObject *module, PyObject *args) {
  Node *node;
  PyObject *given, *result = NULL;
  Py_ssize_t length;
  Key key = {0};
  if (!PyArg_ParseTuple(args, "O!O!npp", &NodeType, &node, &PyTuple_Type, &given, &length, &key.gradients,
                        &key.inference))
    return NULL;
  Py_ssize_t count = PyTuple_GET_SIZE(given);
  if (count != PyTuple_GET_SIZE(node->names)) return PyErr_Format(PyExc_TypeError, "expected each of the operands");
  PyObject *operands[count + 1], *addresses = PyBytes_FromStringAndSize(NULL, count * length * sizeof(uint64_t));
  if (!(operands[count] = addresses)) return NULL;
  memcpy(operands, PySequence_Fast_ITEMS(given), count * sizeof(PyObject *));
  memset(PyBytes_AS_STRING(addresses), 0, PyBytes_GET_SIZE(addresses));
  int status = put_operands(&key, node, operands, (uint64_t *)PyBytes_AS_STRING(addresses), length);
  PyObject *bytes = status == DONE ? PyBytes_FromStringAndSize((char *)key.bytes, key.size) : Py_NewRef(Py_None);
  PyMem_Free(key.bytes);
  Entry *entry = status == DONE && bytes ? (Entry *)Py_XNewRef(PyDict_GetItemWithError(node->table, bytes)) : NULL;
  if (entry && still_holds(entry))
    result = run_plan((Plan *)entry->result, operands, NULL);
  else if (!PyErr_Occurred())
    result = PyObject_CallMethodObjArgs((PyObject *)node, name.miss, bytes, given, addresses, NULL);
  Py_XDECREF(entry);
  Py_XDECREF(bytes);
  Py_DECREF(addresses);
  return result;
}
