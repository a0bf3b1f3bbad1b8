"""Builds the custom-op library: a plain shared object that links neither Python nor CUDA."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"


def native_files(pattern: str) -> list[str]:
    return sorted(map(str, Path("ep/native").glob(pattern)))


setup(
    cmdclass={"build_ext": BuildLibrary},
    ext_modules=[
        Extension(
            "ort_triton.ep.libort_triton",
            sources=native_files("*.cc"),
            depends=native_files("*.h"),
            language="c++",
            libraries=["dl"],
            extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden"],
            # ORT unloads the library with its options, but sessions and Python still use it.
            extra_link_args=["-Wl,-z,nodelete"],
        )
    ],
)
