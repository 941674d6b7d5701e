# Writes the source OUTPUT, which names the commit of the checkout ROOT. Every build runs this, and
# the file is touched only if its text changes. So only a new commit compiles it and links again.
cmake_minimum_required(VERSION 3.25)

set(commit "")
find_program(git git)
# An archive that was unpacked inside another checkout must not take that one's commit.
if(git AND EXISTS "${ROOT}/.git")
  execute_process(COMMAND "${git}" -C "${ROOT}" rev-parse --verify --quiet --short=12 HEAD
    OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  execute_process(
    COMMAND "${git}" -C "${ROOT}" --no-optional-locks status --porcelain --untracked-files=no
    OUTPUT_VARIABLE changes ERROR_QUIET)
  if(NOT commit STREQUAL "" AND NOT changes STREQUAL "")
    string(APPEND commit "-dirty")
  endif()
else()
  # `git archive` writes the commit into this file.
  file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/archived-commit.txt" archived REGEX "^[0-9a-f]+$")
  string(SUBSTRING "${archived}" 0 12 commit)
endif()

file(CONFIGURE OUTPUT "${OUTPUT}" @ONLY CONTENT [[
namespace meshtrain::app {
const char* source_commit() { return "@commit@"; }
}
]])
