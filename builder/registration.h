// The pip build's stand-in for the header of this name that kernel-builder generates.
#pragma once

#include <Python.h>

// Passing through a second macro expands a name that is itself a macro.
#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) \
  STABLE_TORCH_LIBRARY_IMPL(name, key, library)
#define REGISTER_EXTENSION(name) QK_EMPTY_MODULE(name)

// Importing the module loads the library, and loading the library registers the operations.
#define QK_EMPTY_MODULE(name)                                    \
  PyMODINIT_FUNC PyInit_##name() {                               \
    static PyModuleDef definition{PyModuleDef_HEAD_INIT, #name}; \
    return PyModuleDef_Init(&definition);                        \
  }
