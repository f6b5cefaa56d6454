"""Compiling a launch for a GPU that is not here, specialized as Triton would at run time."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature


def target(arch):
    if isinstance(arch, int):
        return GPUTarget("cuda", arch, 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def specialize(launch, arch):
    backend = make_backend(target(arch))
    binder = create_function_from_signature(launch.kernel.signature, launch.kernel.params, backend)
    return backend, binder(*launch.args, **launch.options)


def compile_for(launch, arch):
    backend, bound = specialize(launch, arch)
    options, signature, constants, attributes = launch.kernel._pack_args(backend, launch.options, *bound)
    source = GluonASTSource if launch.kernel.is_gluon() else ASTSource
    return triton.compile(
        source(launch.kernel, signature, constants, attributes), target(arch), options.__dict__
    )
