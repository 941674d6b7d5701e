meshtrain_library(parallel TORCH UNIT_SIZE 19
  SOURCES
    comm/activity.cpp comm/flight.cpp comm/gloo.cpp comm/group.cpp comm/network.cpp comm/world.cpp
    comm/ledger.cpp comm/shared_memory.cpp comm/detail/mailboxes.cpp
    comm/detail/sending_transport.cpp comm/detail/shared_segment.cpp
    launch/launch_environment.cpp launch/launcher.cpp launch/rendezvous.cpp launch/watch.cpp
    launch/restarts.cpp launch/stop_signals.cpp launch/store_socket.cpp launch/detail/roll_call.cpp
    launch/crew.cpp launch/detail/rank_processes.cpp
    context/context_parallel.cpp expert/expert_parallel.cpp
    dtensor/device_mesh.cpp dtensor/dtensor.cpp dtensor/spec.cpp dtensor/state_dict.cpp
    fsdp/param_group.cpp fsdp/sharded_model.cpp fsdp/unit_order.cpp fsdp/detail/replicated_buffers.cpp
    pipeline/partition.cpp pipeline/pipeline.cpp pipeline/schedule.cpp pipeline/simulator.cpp
    tensor/plan.cpp tensor/sequence_parallel.cpp tensor/styles.cpp
  USES nn)
target_include_directories(meshtrain_parallel SYSTEM PRIVATE comm/gloo_declarations)
meshtrain_cuda_sources(parallel WITH comm/nccl_cuda.cpp WITHOUT comm/nccl_absent.cpp)
