find_package(GTest REQUIRED)
include(GoogleTest)

meshtrain_library(parsers TORCH SOURCES fuzz/parsers.cpp USES commands)
if(MESHTRAIN_WITH_FUZZER)
  add_executable(meshtrain_fuzzer fuzz/fuzzer.cpp)
  meshtrain_configure(meshtrain_fuzzer)
  target_link_libraries(meshtrain_fuzzer PRIVATE meshtrain_parsers -fsanitize=fuzzer)
endif()

add_library(kill_at MODULE support/failing_calls.cpp support/kill_at.cpp)
meshtrain_configure(kill_at)
target_link_libraries(kill_at PRIVATE ${CMAKE_DL_LIBS})

add_executable(meshtrain_tests
  support/checks.cpp support/parity.cpp support/plain_model.cpp support/program.cpp
  support/allowed_skips.cpp support/fibers.cpp support/plain_delta_net.cpp support/plain_optimizer.cpp
  support/open_model.cpp support/ranks.cpp support/stream_checker.cpp support/token_files.cpp
  device/arena_test.cpp device/cgroup_test.cpp device/gpu_models_test.cpp
  kernels/attention_test.cpp kernels/experts_test.cpp kernels/kernels_test.cpp
  kernels/fixed_point_test.cpp parallel/bitwise_test.cpp apps/bitwise_test.cpp
  data/questions_test.cpp trainer/search_test.cpp apps/eval_test.cpp
  trainer/pipeline_split_test.cpp apps/pipelines_test.cpp
  kernels/self_check_test.cpp nn/experts_test.cpp nn/layers_test.cpp nn/tape_test.cpp
  kernels/delta_net_test.cpp nn/low_rank_test.cpp nn/token_mixer_test.cpp
  parallel/comm_test.cpp parallel/dtensor_test.cpp parallel/fsdp_test.cpp parallel/parity_test.cpp
  parallel/launch_test.cpp parallel/schedule_test.cpp parallel/streams_test.cpp parallel/watch_test.cpp
  parallel/shared_memory_test.cpp models/hybrid_test.cpp models/models_test.cpp optim/muon_test.cpp
  data/dataset_folder_test.cpp data/documents_test.cpp data/run_order_test.cpp
  data/samples_test.cpp data/token_file_test.cpp data/tokenizer_test.cpp
  checkpoint/checkpoint_test.cpp checkpoint/dequantized_test.cpp fuzz/replay_test.cpp
  trainer/config_test.cpp trainer/open_model_test.cpp trainer/registry_test.cpp
  checkpoint/checkpointer_test.cpp trainer/object_store_test.cpp trainer/spikes_test.cpp trainer/split_check_test.cpp trainer/start_test.cpp
  inference/generator_test.cpp apps/speed_report_test.cpp
  apps/compare_test.cpp apps/race_test.cpp
  apps/data_test.cpp apps/reference_test.cpp apps/resume_test.cpp
  apps/cluster_test.cpp apps/gpu_test.cpp apps/plan_test.cpp apps/train_test.cpp
  apps/check_test.cpp apps/fault_test.cpp apps/health_test.cpp apps/own_model_test.cpp
  apps/limits_test.cpp apps/lost_work_test.cpp apps/rollback_test.cpp apps/schedule_test.cpp
  apps/experts_test.cpp apps/optimizers_test.cpp apps/stages_test.cpp
  apps/corpus_test.cpp apps/defaults_test.cpp apps/import_test.cpp apps/launchers_test.cpp
  trainer/accountant_test.cpp apps/timing_test.cpp
  apps/history_test.cpp apps/reports_test.cpp apps/storage_test.cpp apps/traces_test.cpp apps/vocabulary_test.cpp)
# Its macros for CUDA's names must reach no other source.
set_source_files_properties(support/fibers.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
meshtrain_configure(meshtrain_tests)
meshtrain_unity_build(meshtrain_tests)
target_precompile_headers(meshtrain_tests PRIVATE ${meshtrain_heavy_headers} <gtest/gtest.h> <random>)
set_source_files_properties(support/program.cpp PROPERTIES COMPILE_DEFINITIONS
  "MESHTRAIN_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";MESHTRAIN_PROGRAM=\"$<TARGET_FILE:meshtrain>\";MESHTRAIN_OWN_MODEL=\"$<TARGET_FILE:own_model>\";MESHTRAIN_KILL_AT=\"$<TARGET_FILE:kill_at>\"")
target_link_libraries(meshtrain_tests PRIVATE meshtrain_parsers GTest::gtest_main
  PkgConfig::zlib PkgConfig::zstd)
add_dependencies(meshtrain_tests meshtrain own_model kill_at)
if(CMAKE_BUILD_TYPE STREQUAL "Release")
  target_compile_options(meshtrain_tests PRIVATE -Og) # for the time that compiling takes
endif()

# Each process takes 0.3 s to load LibTorch, so the many short cases of these suites share one.
set(short_suites On/Kernels On/Attention On/ExpertKernels On/FixedPointKernels
  On/DeltaNetKernels Our/Parsers)
foreach(suite IN LISTS short_suites)
  add_test(NAME ${suite} COMMAND meshtrain_tests --gtest_brief=1 "--gtest_filter=${suite}.*")
  set_tests_properties(${suite} PROPERTIES LABELS unit
    FAIL_REGULAR_EXPRESSION " 0 tests from 0 test suites")
endforeach()
set(program_suites AnyBuild Bitwise Check CheckAlone Cluster Compare Data Eval Fault Gpu Health Limits LostWork
  Race RaceOfTwoMachines
  Extension MuonReference On/Reference Optimizers OwnModel PlanCommand ReferenceRun Resume Rollback
  Stages Train Experts Of/ExpertReference CorpusFiles Defaults Imports Launchers Reports Storage
  Pipelines Timing SharedFiles Traces Vocabularies)
foreach(kind short program)
  list(JOIN ${kind}_suites ".*:" ${kind})
  string(APPEND ${kind} ".*")
endforeach()
# Other work on the cores would change which rank is the slowest.
set(alone "Health.ARankThatIsAlwaysTheSlowest*:CheckAlone.*")
set(discovery DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
gtest_discover_tests(meshtrain_tests ${discovery} TEST_FILTER "${program}-${alone}")
gtest_discover_tests(meshtrain_tests ${discovery} TEST_FILTER "${alone}" PROPERTIES RUN_SERIAL ON)
gtest_discover_tests(meshtrain_tests ${discovery} TEST_FILTER "-${short}:${program}"
  PROPERTIES LABELS unit)

add_test(NAME Layering COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/layering.cmake")
add_test(NAME GlooDeclarations
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/parallel/gloo_declarations_test.sh" "${CMAKE_CXX_COMPILER}")
add_test(NAME Install COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh" "${PROJECT_BINARY_DIR}"
  "${CMAKE_CXX_COMPILER}" "${CMAKE_C_COMPILER}")
