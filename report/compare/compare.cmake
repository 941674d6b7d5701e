# Adds the analysis and the pages of `meshtrain compare` to the library of report/.

target_sources(meshtrain_report PRIVATE table.cpp
  compare/bars.cpp compare/breakdown.cpp compare/speed.cpp compare/verdict.cpp compare/history.cpp
  compare/charts.cpp compare/checkpoints.cpp compare/comparison.cpp compare/html.cpp
  compare/measures.cpp compare/page.cpp compare/run_log.cpp compare/tables.cpp)
meshtrain_unity_build(meshtrain_report)

# The page's template is compiled in, so that the program needs no file beside it.
set(template_file "${CMAKE_CURRENT_LIST_DIR}/page.html")
set(template_source "${CMAKE_CURRENT_BINARY_DIR}/html_template.cpp")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${template_file}")
file(READ "${template_file}" template_text)
file(CONFIGURE OUTPUT "${template_source}" @ONLY CONTENT [[
namespace meshtrain::report {
const char* html_template() { return R"html(@template_text@)html"; }
}
]])
target_sources(meshtrain_report PRIVATE "${template_source}")
set_source_files_properties("${template_source}" PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
