// The stand-in libcuda.so.1. The bindings find every driver function through cuGetProcAddress_v2, and this one asks
// tests/standin/entries.py, in the interpreter that loaded the library. A C program gets an interpreter of its own.

// Declared here, so that building needs no Python headers.
int Py_IsInitialized(void);
void Py_InitializeEx(int signals);
void* PyEval_SaveThread(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void* PyImport_ImportModule(const char* name);
void* PyObject_CallMethod(void* object, const char* name, const char* format, ...);
void* PyLong_AsVoidPtr(void* number);
void Py_DecRef(void* object);
void PyErr_Print(void);
void abort(void);

static int succeed(void) { return 0; }

// NVRTC calls this one by name, and crashes if it is missing.
int cuGetExportTable(const void** table, const void* id) { return 801; }

#if DRIVER_MAJOR >= 12
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags, int* status) {
    if (!Py_IsInitialized()) {
        Py_InitializeEx(0);
        PyEval_SaveThread();
    }
    int state = PyGILState_Ensure();
    void* module = PyImport_ImportModule("tests.standin.entries");
    void* address = module ? PyObject_CallMethod(module, "resolve", "sin", name, version, (long)succeed) : 0;
    if (!address) {
        PyErr_Print();
        abort();
    }
    *function = PyLong_AsVoidPtr(address);
    if (status) *status = !*function;
    Py_DecRef(address);
    Py_DecRef(module);
    PyGILState_Release(state);
    return 0;
}
#else
// Older bindings look these up by name instead.
int cuInit(unsigned flags) { return succeed(); }
int cuDriverGetVersion(int* version) { *version = 1000 * DRIVER_MAJOR + 80; return 0; }
#endif
