"""Builds the custom-op library: a plain shared object that links neither Python nor CUDA."""

import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extension(self, extension: Extension) -> None:
        # Bundles take the library to hosts whose libstdc++ may be older, so it has its own.
        query = [*self.compiler.compiler_cxx, "-print-file-name=libstdc++.a"]
        if Path(subprocess.check_output(query, text=True).strip()).is_absolute():
            extension.extra_link_args.append("-static-libstdc++")
        super().build_extension(extension)


FOLDERS = {
    "ort_triton": "api",
    **{f"ort_triton.{name}": name for name in ("ep", "graph_rewrites", "models", "ops")},
}


def native_files(pattern: str) -> list[str]:
    return sorted(map(str, Path("ep/native").rglob(pattern)))


setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{top}.{name}" for top, folder in FOLDERS.items() for name in find_packages(folder)),
    ],
    cmdclass={"build_ext": BuildLibrary},
    ext_modules=[
        Extension(
            "ort_triton.ep.libort_triton",
            sources=native_files("*.cc"),
            depends=native_files("*.h"),
            language="c++",
            libraries=["dl"],
            extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden"],
            extra_link_args=[
                # ORT unloads the library with its options, but sessions and Python still use it.
                "-Wl,-z,nodelete",
                # Copies from several bundles share a process, and must share nothing else.
                "-Wl,--exclude-libs,ALL,-Bsymbolic,--gc-sections",
            ],
        )
    ],
)
