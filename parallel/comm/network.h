#pragma once

#include <optional>
#include <string>

namespace meshtrain::parallel {

/// By its spelling. A host's own name may resolve to loopback too, but only on that host.
bool is_loopback(const std::string& address);

/// The address of the interface through which this machine reaches `host`. Nothing is sent.
std::optional<std::string> own_address_towards(const std::string& host);

}  // namespace meshtrain::parallel
