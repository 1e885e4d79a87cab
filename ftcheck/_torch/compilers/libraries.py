"""Inductor's C++ kernels, many to a library. It would build one for each, and mostly wait for the headers."""

import importlib.machinery
import importlib.util
import itertools
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ftcheck._torch import private

_PER_LIBRARY = 8  # kernels, which take about as long to compile as the headers do
_WITHOUT_PRECOMPILING = 4  # builds, which take as long in the headers as it does to precompile those
_builds = itertools.count()

_INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)
_ENTRY = re.compile(r'extern "C"\s+(?:__declspec\(dllexport\)\s+)?void\s+\w+\(')

# `link` takes the address of torch's function for a tensor's pointer, which spares the headers of tensors.
_BINDINGS = """
#include <Python.h>
static void* (*data_ptr)(PyObject*);

template <typename T> static T parse(PyObject* arg) {
    if constexpr (std::is_pointer_v<T>) {
        return static_cast<T>(data_ptr(arg));
    } else {
        T number = std::is_integral_v<T> ? T(PyLong_AsLongLong(arg)) : T(PyFloat_AsDouble(arg));
        if (PyErr_Occurred()) throw std::runtime_error("a kernel expected a number");
        return number;
    }
}

template <typename... T, size_t... i>
static void apply_to(void (*kernel)(T...), PyObject* const* args, std::index_sequence<i...>) {
    kernel(parse<T>(args[i])...);
}

template <typename... T> static void run(void (*kernel)(T...), PyObject* const* args, size_t count) {
    if (count != sizeof...(T)) throw std::runtime_error("a kernel expected another number of arguments");
    apply_to(kernel, args, std::index_sequence_for<T...>());
}

template <auto kernel> static PyObject* bound(PyObject*, PyObject* const* args, Py_ssize_t count) {
    try {
        run(kernel, args, count);
    } catch (const std::exception& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
    Py_RETURN_NONE;
}

static PyObject* link_to_torch(PyObject*, PyObject* address) {
    data_ptr = reinterpret_cast<decltype(data_ptr)>(PyLong_AsVoidPtr(address));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {KERNELS {"link", link_to_torch, METH_O}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernel", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_kernel() { return PyModule_Create(&definition); }
"""


def _source_of(kernels: dict[str, str]) -> str:
    includes = dict.fromkeys(line for code in kernels.values() for line in _INCLUDE.findall(code))
    bodies = (
        f"namespace {name} {{{_ENTRY.sub('static void kernel(', _INCLUDE.sub('', code))}}}\n"
        for name, code in kernels.items()
    )
    methods = "".join(f'{{"{name}", (PyCFunction)bound<{name}::kernel>, METH_FASTCALL}}, ' for name in kernels)
    return "".join([*includes, *bodies, _BINDINGS.replace("KERNELS", methods)])


def build(kernels: dict[str, str]) -> dict[str, bytes]:
    """From the code of kernels to the contents of libraries, both by name. Several cores build one each."""
    if not kernels:
        return {}
    config, cache = (
        private("torch._inductor:config"),
        private("torch._inductor.codecache:CppPythonBindingsCodeCache"),
    )
    count = min(
        private("torch._inductor.async_compile:get_compile_threads")(), -(-len(kernels) // _PER_LIBRARY)
    )
    sources = [_source_of(dict(list(kernels.items())[i::count])) for i in range(count)]
    precompiles = config.cpp_cache_precompile_headers and next(_builds) >= _WITHOUT_PRECOMPILING
    with config.patch(cpp_cache_precompile_headers=precompiles), ThreadPoolExecutor(count) as pool:
        loaders = [cache.load_async(source, submit_fn=pool.submit) for source in sources]
        libraries = [loader() for loader in loaders]
    return {library.__name__: Path(library.__file__).read_bytes() for library in libraries}


def load(libraries: dict[str, bytes]) -> dict[str, Callable[..., None]]:
    """The kernels of what `build` gave. This imports no part of Inductor."""
    kernels: dict[str, Callable[..., None]] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, contents in libraries.items():
            (path := Path(folder, name + importlib.machinery.EXTENSION_SUFFIXES[-1])).write_bytes(contents)
            spec: Any = importlib.util.spec_from_file_location(name, path)
            library = importlib.util.module_from_spec(spec)
            sys.modules.pop(name, None)  # or Inductor would take it for its own, whose file is still there
            library.link(private("torch._C:_dynamo.guards._torchinductor_pyobject_tensor_data_ptr"))
            kernels |= {
                variable: value for variable, value in vars(library).items() if variable.startswith("cpp_")
            }
    return kernels
