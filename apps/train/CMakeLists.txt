meshtrain_library(commands TORCH COLD UNIT_SIZE 40
  SOURCES check.cpp compare.cpp eval.cpp export.cpp generate.cpp inspect.cpp plan.cpp ranks.cpp
    repeat.cpp report.cpp samples.cpp stop_signal.cpp tokenize.cpp train.cpp command_line.cpp
    check/findings.cpp check/layouts.cpp check/machine.cpp check/speed.cpp
    compare_output.cpp race.cpp race/layout_option.cpp race/lineup.cpp
  USES inference planner trainer
  LINKS "$<BUILD_INTERFACE:CLI11::CLI11>")
target_compile_definitions(meshtrain_commands PRIVATE MESHTRAIN_VERSION="${PROJECT_VERSION}")

# The commit has a source to itself, so that a new one compiles nothing else.
set(commit_source "${CMAKE_CURRENT_BINARY_DIR}/commit.cpp")
set(write_commit "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${commit_source}"
  -P "${PROJECT_SOURCE_DIR}/cmake/commit.cmake")
execute_process(COMMAND ${write_commit} COMMAND_ERROR_IS_FATAL ANY)
add_custom_target(meshtrain_commit COMMAND ${write_commit} BYPRODUCTS "${commit_source}"
  COMMENT "Checking the commit" VERBATIM)
add_dependencies(meshtrain_commands meshtrain_commit)
target_sources(meshtrain_commands PRIVATE "${commit_source}")
set_source_files_properties("${commit_source}" PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(meshtrain main.cpp)
meshtrain_configure(meshtrain)
target_precompile_headers(meshtrain REUSE_FROM meshtrain_precompiled)
target_link_libraries(meshtrain PRIVATE meshtrain_commands)
# DT_RPATH, unlike DT_RUNPATH, also serves the libraries' own dependencies in a bundle.
target_link_options(meshtrain PRIVATE LINKER:--disable-new-dtags)
set_target_properties(meshtrain PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
