meshtrain_library(commands TORCH
  SOURCES compare.cpp eval.cpp export.cpp generate.cpp inspect.cpp plan.cpp report.cpp
    tokenize.cpp train.cpp
    compare/comparison.cpp compare/layout_runs.cpp compare/page.cpp compare/run_log.cpp
    compare/tables.cpp
  USES trainer)

add_executable(meshtrain main.cpp)
meshtrain_configure(meshtrain)
target_link_libraries(meshtrain PRIVATE meshtrain_commands CLI11::CLI11)
target_compile_definitions(meshtrain PRIVATE MESHTRAIN_VERSION="${PROJECT_VERSION}")
set_target_properties(meshtrain PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
