# Sets DEFORMKIT_VERSION to the numbers in `deformkit.__version__`, the one place that states it.
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/../python/deformkit/__init__.py DEFORMKIT_VERSION
     REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" DEFORMKIT_VERSION "${DEFORMKIT_VERSION}")
