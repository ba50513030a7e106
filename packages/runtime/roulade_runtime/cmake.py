"""NAMEConfig.cmake, in which `find_package(NAME)` finds the target NAME::NAME."""

import os
import re

from .destination import MARK, Destination

_TEMPLATE = """\
# For CMake 3.13 and later, {mark}. With {name}_DIR set to this folder:
#
#   find_package({name} CONFIG REQUIRED)
#   target_link_libraries(program PRIVATE {name}::{name})
set({name}_LIBRARY {library})
if(NOT TARGET {name}::{name})
  add_library({name}::{name} {kind} IMPORTED)
  set_target_properties({name}::{name} PROPERTIES{properties})
endif()
"""
_HERE = "${CMAKE_CURRENT_LIST_DIR}"


def cmake_package(to: Destination) -> bytes:
    library = _quoted(to.path.name, f"{_HERE}/")
    kind, properties = "SHARED", {"IMPORTED_LOCATION": library}
    if to.is_static:
        kind = "STATIC"
        if to.system_libraries:
            properties["INTERFACE_LINK_LIBRARIES"] = f'"{";".join(to.system_libraries)}"'
    elif to.system == "windows":
        properties["IMPORTED_IMPLIB"] = _quoted(to.import_library.name, f"{_HERE}/")
    elif to.system == "macos":
        properties["IMPORTED_SONAME"] = _quoted(to.path.name, "@rpath/")
    elif re.fullmatch(r"[\w.+-]+", to.path.name):  # CMake passes an option to the shell as it is.
        # The library has no SONAME. A program that linked it by its path would look only there.
        kind, properties = "INTERFACE", {"INTERFACE_LINK_DIRECTORIES": f'"{_HERE}"'}
        properties["INTERFACE_LINK_LIBRARIES"] = _quoted(to.path.name, "-l:")
    properties["INTERFACE_INCLUDE_DIRECTORIES"] = f'"{_HERE}"'
    lines = "".join(f"\n    {key} {value}" for key, value in properties.items())
    text = _TEMPLATE.format(mark=MARK, name=to.name, library=library, kind=kind, properties=lines)
    return os.fsencode(text)


def _quoted(text: str, start: str) -> str:
    """An argument that is `start` as CMake expands it, and then exactly `text`."""
    escaped = re.sub(r'[\\"$@]', r"\\\g<0>", text).replace("\n", r"\n").replace("\r", r"\r")
    return f'"{start}{escaped}"'
