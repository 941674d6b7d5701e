#include "parallel/comm/network.h"

#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "io/file.h"

namespace meshtrain::parallel {

bool is_loopback(const std::string& address) {
  return address == "localhost" || address.starts_with("127.") || address == "::1";
}

// Connecting a datagram socket only chooses its route.
std::optional<std::string> own_address_towards(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* list = nullptr;
  if (::getaddrinfo(host.c_str(), "1", &hints, &list) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(list, ::freeaddrinfo);
  for (const addrinfo* remote = list; remote != nullptr; remote = remote->ai_next) {
    const io::Descriptor probe(::socket(remote->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* local = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof(storage);
    std::array<char, NI_MAXHOST> text{};
    if (::connect(probe.get(), remote->ai_addr, remote->ai_addrlen) == 0 &&
        ::getsockname(probe.get(), local, &length) == 0 &&
        ::getnameinfo(local, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      return text.data();
    }
  }
  return std::nullopt;
}

}  // namespace meshtrain::parallel
