"""Where the C++ headers are. It imports no torch, so that a build script can ask quickly."""

from pathlib import Path

_HERE = Path(__file__).resolve().parent


def get_include() -> str:
    """The folder to give the compiler with `-I`, for `#include <castplan/amp.h>`."""
    return str(_HERE / "include")


def get_cmake_dir() -> str:
    """The folder to give CMake as `castplan_DIR` or in `CMAKE_PREFIX_PATH`, for `find_package(castplan)`."""
    return str(_HERE / "cmake")
