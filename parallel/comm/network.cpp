#include "parallel/comm/network.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>

#include "diagnostics/text.h"

namespace meshtrain::parallel {

bool is_loopback(const std::string& address) {
  return address == "localhost" || address.starts_with("127.") || address == "::1";
}

bool for_sockets_of(const char* host, int port, int type,
                    const std::function<bool(io::Descriptor&, const addrinfo&)>& use) {
  const addrinfo hints{.ai_socktype = type};
  addrinfo* list = nullptr;
  if (::getaddrinfo(host, concat(port).c_str(), &hints, &list) != 0) return false;
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(list, ::freeaddrinfo);
  for (const addrinfo* address = list; address != nullptr; address = address->ai_next) {
    io::Descriptor socket(::socket(address->ai_family, type | SOCK_CLOEXEC, 0));
    if (socket.get() >= 0 && use(socket, *address)) return true;
  }
  return false;
}

rlim_t raise_open_file_limit() {
  // Some libraries go through all possible descriptors, and a container may allow a billion.
  constexpr rlim_t kPlenty = 1 << 20;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kPlenty));
  ::setrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

// Connecting a datagram socket only chooses its route.
std::optional<std::string> own_address_towards(const std::string& host) {
  std::array<char, NI_MAXHOST> text{};
  const auto finds_route = [&](const io::Descriptor& probe, const addrinfo& remote) {
    sockaddr_storage storage{};
    auto* local = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof(storage);
    return ::connect(probe.get(), remote.ai_addr, remote.ai_addrlen) == 0 &&
           ::getsockname(probe.get(), local, &length) == 0 &&
           ::getnameinfo(local, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  };
  if (!for_sockets_of(host.c_str(), 1, SOCK_DGRAM, finds_route)) return std::nullopt;
  return text.data();
}

}  // namespace meshtrain::parallel
