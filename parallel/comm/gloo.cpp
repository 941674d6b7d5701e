#include "parallel/comm/gloo.h"

#include <ATen/ops/add.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "diagnostics/error.h"

namespace meshtrain::parallel {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;

/// Gloo's own all-gather and reduce-scatter copy through temporary buffers, and take three to four
/// times as long as its sends. So both are made of sends.
class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)), rank_(backend_->getRank()), size_(backend_->getSize()) {}

  Wait all_gather(const at::Tensor& all, const at::Tensor& own) override {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size_; ++step) {
      sends.push_back({.tensor = own, .peer = peer(step)});
      receives.push_back({.tensor = all[peer(-step)], .peer = peer(-step)});
    }
    Wait wait = exchange(sends, receives);
    all[rank_].copy_(own);
    return wait;
  }

  Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) override {
    const at::Tensor others = own.new_empty({size_ - 1, own.numel()});
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size_; ++step) {
      sends.push_back({.tensor = all[peer(step)], .peer = peer(step)});
      receives.push_back({.tensor = others[step - 1], .peer = peer(-step)});
    }
    return [wait = exchange(sends, receives), own, mine = all[rank_], others] {
      wait();
      // More than two terms of bfloat16 are rounded once, not after each addition.
      const bool widen = others.size(0) > 1 && own.scalar_type() == at::kBFloat16;
      at::Tensor sum = widen ? mine.to(at::kFloat) : own;
      at::add_out(sum, widen ? sum : mine, others[0]);
      for (int64_t i = 1; i < others.size(0); ++i) sum.add_(others[i]);
      if (widen) own.copy_(sum);
    };
  }

  Wait all_reduce(const at::Tensor& values) override {
    std::vector<at::Tensor> list{values};
    return [work = backend_->allreduce(list)] { work->wait(); };
  }

  Wait exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (const auto& [tensor, from] : receives) {
      std::vector<at::Tensor> list{tensor};
      works.push_back(backend_->recv(list, from, 0));
    }
    for (const auto& [tensor, to] : sends) {
      std::vector<at::Tensor> list{tensor};
      works.push_back(backend_->send(list, to, 0));
    }
    return [works] {
      for (const auto& work : works) work->wait();
    };
  }

 private:
  [[nodiscard]] int peer(int distance) const { return (rank_ + size_ + distance) % size_; }

  c10::intrusive_ptr<c10d::Backend> backend_;
  int rank_;
  int size_;
};

bool is_loopback(const std::string& address) {
  return address == "localhost" || address.starts_with("127.") || address == "::1";
}

c10d::TCPStoreOptions server_options(LoopbackSocket socket) {
  c10d::TCPStoreOptions options;
  options.port = socket.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.masterListenFd = socket.descriptor.release();
  return options;
}

Store reach_store(const LaunchEnvironment& launch, std::chrono::seconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = launch.master_port;
  options.isServer = launch.rank == 0 && !launch.launcher_hosts_store;
  options.waitWorkers = false;
  // Left to itself, the store would listen on every interface.
  if (options.isServer &&
      (launch.master_address == "127.0.0.1" || launch.master_address == "localhost")) {
    options = server_options(LoopbackSocket(launch.master_port));
  }
  options.timeout = timeout;
  return c10::make_intrusive<c10d::PrefixStore>(
      concat("meshtrain/", launch.restart_count),
      c10::make_intrusive<c10d::TCPStore>(launch.master_address, options));
}

auto network_device(const LaunchEnvironment& launch) {
  if (const char* names = std::getenv("GLOO_SOCKET_IFNAME"); names != nullptr && *names != '\0') {
    const std::string list = names;
    return c10d::ProcessGroupGloo::createDeviceForInterface(list.substr(0, list.find(',')));
  }
  return is_loopback(launch.master_address)
             ? c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")
             : c10d::ProcessGroupGloo::createDefaultDevice();
}

template <class Call>
auto while_connecting(const LaunchEnvironment& launch, const Call& call) {
  const auto failure = [&](const std::string& cause) {
    return PeerError("the ranks did not all meet at ", launch.master_address, ":",
                     launch.master_port, ": ", cause.substr(0, cause.find('\n')));
  };
  try {
    return call();
  } catch (const c10::Error& error) {
    throw failure(error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    throw failure(error.what());
  }
}

}  // namespace

Connector gloo_connector(const LaunchEnvironment& launch, Timeouts timeouts) {
  const Store store =
      while_connecting(launch, [&] { return reach_store(launch, timeouts.connect); });
  const auto device = while_connecting(launch, [&] { return network_device(launch); });
  return [=](const std::string& name, int rank, int size) {
    const Store own = c10::make_intrusive<c10d::PrefixStore>(name, store);
    const auto options = c10d::ProcessGroupGloo::Options::create(
        name.starts_with(kSlowGroup) ? timeouts.operation + std::chrono::hours(1)
                                     : timeouts.operation);
    options->devices.push_back(device);
    options->threads = 1;
    return while_connecting(launch, [&] {
      // Ranks may come far apart. They wait here, where the longer timeout for connecting holds.
      if (own->add("arrived", 1) == size) own->set("complete", std::vector<uint8_t>{1});
      own->wait({"complete"}, timeouts.connect);
      return std::make_unique<GlooTransport>(
          c10::make_intrusive<c10d::ProcessGroupGloo>(own, rank, size, options));
    });
  };
}

LoopbackSocket::LoopbackSocket(int wanted_port)
    : descriptor(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(wanted_port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  const int reuse = 1;
  if (::setsockopt(descriptor.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof(reuse)) != 0 ||
      ::bind(descriptor.get(), generic, length) != 0 ||
      ::listen(descriptor.get(), SOMAXCONN) != 0 ||
      ::getsockname(descriptor.get(), generic, &length) != 0) {
    throw Error("cannot listen on 127.0.0.1:", wanted_port, ": ",
                std::generic_category().message(errno));
  }
  port = ntohs(address.sin_port);
}

std::shared_ptr<void> host_store(LoopbackSocket socket) {
  return std::make_shared<Store>(
      c10::make_intrusive<c10d::TCPStore>("127.0.0.1", server_options(std::move(socket))));
}

}  // namespace meshtrain::parallel
