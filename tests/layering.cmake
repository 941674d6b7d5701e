# A folder includes only from itself and from the folders below it, no installed header includes an
# internal one, and no files include each other in a cycle. docs/architecture.md has the table.
cmake_minimum_required(VERSION 3.25)

set(base diagnostics/ io/)
set(uses_diagnostics "")
set(uses_io diagnostics/)
set(uses_device ${base})
set(uses_data ${base})
set(uses_kernels ${uses_device} device/)
set(uses_nn ${uses_kernels} kernels/)
set(uses_parallel ${uses_nn} nn/)
set(uses_models ${uses_nn} nn/)
set(uses_optim ${uses_parallel} parallel/dtensor/ parallel/fsdp/)
set(uses_checkpoint ${uses_device} device/ parallel/comm/ parallel/dtensor/)
set(uses_trainer ${uses_parallel} parallel/ models/ optim/ data/ checkpoint/)
set(uses_inference ${uses_trainer} trainer/)
set(uses_apps ${uses_inference} inference/)

# Inside a folder: pairs of a pattern for files, and one for what those may not include.
set(kept_apart
  "^parallel/(comm|launch)/" "^parallel/(dtensor|tensor|fsdp|pipeline|context|expert)/"
  "^parallel/comm/" "^parallel/launch/(launcher|rendezvous|watch|detail)"
  "^models/common/" "^models/(family|hf/|deepseek_v3/|llama3/|mistral/|mixtral/|qwen2/|qwen3/)"
  "^trainer/config/" "^(trainer/(setup|step|state|report|planning)|models|optim|parallel|nn)/"
  "^trainer/step/(engine|batches|totals|detail)" "^(trainer/(config|setup)|models)/"
  "^trainer/step/" "^trainer/(state|report|planning)/"
  "^trainer/report/(metrics|sink|tensorboard)" "^trainer/(config|setup|state|planning)/"
  "^trainer/planning/" "^trainer/(state|report)/"
  "^trainer/(config|setup|step|state|report|planning)/" "^trainer/(train\\.h|detail/)")

function(check_include source header allowed)
  list(JOIN allowed "|" pattern)
  if(NOT header MATCHES "^(${pattern})")
    message(SEND_ERROR "${source} may not include ${header}")
  endif()
  if(NOT EXISTS "${ROOT}/${header}")
    message(SEND_ERROR "${source} includes ${header}, which has moved or does not exist")
  endif()
  if(source MATCHES "\\.h$" AND NOT source MATCHES "^apps/|/detail/" AND header MATCHES "/detail/")
    message(SEND_ERROR "${source} is installed, and ${header}, which it includes, is not")
  endif()
  while(kept_apart)
    list(POP_FRONT kept_apart files forbidden)
    if(source MATCHES "${files}" AND header MATCHES "${forbidden}")
      message(SEND_ERROR "${source} may not include ${header}")
    endif()
  endwhile()
endfunction()

# A header and its source file count as one, named without the extension.
set(files "")
foreach(folder diagnostics io device data kernels nn parallel models optim checkpoint trainer
    inference apps)
  file(GLOB_RECURSE sources RELATIVE "${ROOT}" "${ROOT}/${folder}/*.h" "${ROOT}/${folder}/*.cpp"
    "${ROOT}/${folder}/*.cu")
  if(NOT sources)
    message(SEND_ERROR "${folder} has no sources")
  endif()
  foreach(source IN LISTS sources)
    set(allowed ${folder}/ ${uses_${folder}})
    # A model knows nothing of parallelism. Its plan does, and the family that names the plan.
    if(source MATCHES "^models/(.*/plan\\.(cpp|h)|family\\.h)$")
      list(APPEND allowed parallel/tensor/ parallel/expert/)
    endif()
    cmake_path(REMOVE_EXTENSION source OUTPUT_VARIABLE file)
    list(APPEND files "${file}")
    file(STRINGS "${ROOT}/${source}" headers REGEX "^#include \"")
    list(TRANSFORM headers REPLACE "^#include \"([^\"]*)\".*" "\\1")
    foreach(header IN LISTS headers)
      check_include("${source}" "${header}" "${allowed}")
      cmake_path(REMOVE_EXTENSION header)
      list(APPEND includes_${file} "${header}")
    endforeach()
    list(REMOVE_ITEM includes_${file} "${file}")
  endforeach()
endforeach()

# Depth first. `path` holds the files that led to this one.
function(look_for_cycle file path)
  if(file IN_LIST path)
    list(JOIN path " -> " chain)
    message(SEND_ERROR "these files include each other: ${chain} -> ${file}")
  endif()
  get_property(visited GLOBAL PROPERTY visited_${file})
  if(visited)
    return()
  endif()
  set_property(GLOBAL PROPERTY visited_${file} TRUE)
  list(APPEND path "${file}")
  foreach(next IN LISTS includes_${file})
    look_for_cycle("${next}" "${path}")
  endforeach()
endfunction()

foreach(file IN LISTS files)
  look_for_cycle("${file}" "")
endforeach()
