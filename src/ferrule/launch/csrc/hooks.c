/* The Python callbacks and interned names that every file uses. */
#include "native.h"

Hooks hooks;
Names name;

/* A value that Python cannot describe is left to the slow path, whose error names the argument. */
int decline_on_error(void) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return FAILED;
  PyErr_Clear();
  return DECLINED;
}
