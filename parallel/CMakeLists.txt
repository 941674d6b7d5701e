meshtrain_library(parallel TORCH
  SOURCES
    comm/activity.cpp comm/gloo.cpp comm/gloo_connections.cpp comm/group.cpp
    comm/launch_environment.cpp comm/launcher.cpp comm/network.cpp comm/rendezvous.cpp
    comm/roll_call.cpp comm/watch.cpp comm/world.cpp
    context/context_parallel.cpp
    dtensor/device_mesh.cpp dtensor/dtensor.cpp dtensor/spec.cpp dtensor/state_dict.cpp
    fsdp/param_group.cpp fsdp/sharded_model.cpp fsdp/unit_order.cpp
    pipeline/partition.cpp pipeline/pipeline.cpp pipeline/schedule.cpp pipeline/simulator.cpp
    tensor/plan.cpp tensor/sequence_parallel.cpp tensor/styles.cpp
  USES nn)
target_include_directories(meshtrain_parallel SYSTEM PRIVATE comm/gloo_declarations)
meshtrain_cuda_sources(parallel WITH comm/nccl_cuda.cpp WITHOUT comm/nccl_absent.cpp)
