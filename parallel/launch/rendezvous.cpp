#include "parallel/launch/rendezvous.h"

#include <c10/util/Logging.h>
#include <netdb.h>
#include <sys/socket.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "diagnostics/error.h"
#include "parallel/comm/network.h"
#include "parallel/launch/detail/roll_call.h"

namespace meshtrain::parallel {
namespace {

/// The store's host has a socket for each rank, which the usual soft limit of 1,024 would not allow
/// for long.
void allow_open_files(const LaunchEnvironment& launch) {
  const rlim_t limit = raise_open_file_limit();
  const rlim_t needed = launch.world_size + 64;
  if (launch.rank == 0 && limit < needed) {
    throw InputError("the machine of rank 0 needs ", needed, " open files for ", launch.world_size,
                     " ranks, and its hard limit is ", limit, ". Raise `ulimit -Hn` there");
  }
}

/// The store's own client would print a stack trace for each try that fails.
void wait_for_master(const LaunchEnvironment& launch, std::chrono::seconds patience) {
  const auto connects = [](const io::Descriptor& socket, const addrinfo& address) {
    const timeval limit{.tv_sec = 5};
    ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
    return ::connect(socket.get(), address.ai_addr, address.ai_addrlen) == 0;
  };
  if (keep_trying(patience, [&] {
        return for_sockets_of(launch.master_address.c_str(), launch.master_port, SOCK_STREAM,
                              connects);
      })) {
    return;
  }
  throw PeerError("rank 0 never arrived: nothing answered at ", launch.master_address, ":",
                  launch.master_port, " within comm.init_timeout_seconds = ", patience.count(),
                  kIfTokenizing);
}

/// c10d warns that an address has no name, on any network without reverse DNS, and prints a stack
/// trace in each rank when the store goes. Its failures reach us as exceptions anyway.
Store connect_quietly(const std::string& address, const c10d::TCPStoreOptions& options) {
  constexpr int kErrorsOnly = 2;
  if (process_variable("TORCH_CPP_LOG_LEVEL").empty()) FLAGS_caffe2_log_level = kErrorsOnly;
  return c10::make_intrusive<c10d::TCPStore>(address, options);
}

Store serve(StoreSocket socket) {
  c10d::TCPStoreOptions options;
  options.port = socket.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.masterListenFd = socket.descriptor.release();
  return connect_quietly(socket.own_address, options);
}

Store reach_store(const LaunchEnvironment& launch, std::chrono::seconds timeout) {
  Store store;
  if (launch.world_size == 1) {
    store = c10::make_intrusive<c10d::HashStore>();  // a lone rank has no master
  } else if (launch.rank == 0 && !launch.launcher_hosts_store) {
    store = serve(StoreSocket(launch.master_address, launch.master_port, timeout));
  } else {
    wait_for_master(launch, timeout);
    c10d::TCPStoreOptions options;
    options.port = launch.master_port;
    options.waitWorkers = false;
    options.timeout = timeout;
    store = connect_quietly(launch.master_address, options);
  }
  store->setTimeout(timeout);
  return c10::make_intrusive<c10d::PrefixStore>(
      "meshtrain" + process_variable(kStorePrefixVariable), store);
}

/// Ranks may come far apart. They wait here, where the longer timeout for connecting holds.
bool all_arrive(c10d::Store& store, int count, std::chrono::seconds patience) {
  store.add("arrived", 1);
  return keep_trying(patience, [&] { return store.add("arrived", 0) >= count; });
}

template <class Call>
auto while_connecting(const LaunchEnvironment& launch, const Call& call) {
  const auto failure = [&](const std::string& cause) {
    return PeerError("the ranks did not all meet at ", launch.master_address, ":",
                     launch.master_port, ": ", cause.substr(0, cause.find('\n')));
  };
  try {
    return call();
  } catch (const Error&) {
    throw;
  } catch (const c10::Error& error) {
    throw failure(error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    throw failure(error.what());
  }
}

Connector connector(const Store& store, const LaunchEnvironment& launch, Timeouts timeouts,
                    c10::Device device, LocalTransport local) {
  return [=, gloo = gloo_backend(launch.master_address)](const std::string& name, int rank,
                                                         int size, GroupKind kind) {
    const bool control = kind == GroupKind::kControl;
    Membership membership{.store = c10::make_intrusive<c10d::PrefixStore>(name, store),
                          .group = name,
                          .rank = rank,
                          .size = size,
                          .timeout = timeouts.operation + std::chrono::hours(control ? 1 : 0),
                          .connect_timeout = timeouts.connect,
                          .launcher = launcher_process()};
    if (control) membership.largest_full_mesh = 0;  // they span the whole run, and carry only text
    return while_connecting(launch, [&]() -> std::unique_ptr<Transport> {
      if (!all_arrive(*membership.store, size, timeouts.connect)) {
        throw PeerError("not all ranks joined the group '", name,
                        "' within comm.init_timeout_seconds");
      }
      if (device.is_cuda() && !control) return make_nccl_transport(membership, device);
      if (local == LocalTransport::kSharedMemory && !control) {
        if (auto shared = make_shared_memory_transport(membership)) return shared;
      }
      return gloo(membership);
    });
  };
}

Store gather_at_store(const LaunchEnvironment& launch, std::chrono::seconds patience) {
  allow_open_files(launch);
  return while_connecting(launch, [&] {
    Store store;
    while (!store) store = call_the_roll(reach_store(launch, patience), launch, patience);
    return store;
  });
}

std::shared_ptr<c10d::Store> as_shared(const Store& store) {
  return {std::make_shared<Store>(store), store.get()};
}

}  // namespace

std::string reachable_master(const LaunchEnvironment& launch) {
  const bool is_ours = !launch.launcher_hosts_store && launch.local_world_size < launch.world_size;
  return is_ours ? master_among_machines(launch.master_address) : launch.master_address;
}

std::shared_ptr<c10d::Store> meet_at_store(const LaunchEnvironment& launch,
                                           std::chrono::seconds patience) {
  return as_shared(gather_at_store(launch, patience));
}

Meeting meet(const LaunchEnvironment& launch, Timeouts timeouts, c10::Device device,
             LocalTransport local) {
  // c10d's record of its last 2,000 calls would grow for as many steps, and only NCCL reads it.
  if (device.is_cpu()) ::setenv("TORCH_FR_BUFFER_SIZE", "0", /*overwrite=*/0);
  LaunchEnvironment here = launch;
  here.master_address = reachable_master(launch);
  const Store store = gather_at_store(here, timeouts.connect);
  return while_connecting(here, [&]() -> Meeting {
    return {.rank = launch.rank,
            .size = launch.world_size,
            .ranks_here = launch.local_world_size,
            .store = as_shared(store),
            .connect = connector(store, here, timeouts, device, local)};
  });
}

std::shared_ptr<void> host_store(StoreSocket socket) {
  return std::make_shared<Store>(serve(std::move(socket)));
}

}  // namespace meshtrain::parallel
