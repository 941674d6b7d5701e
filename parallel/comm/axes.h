#pragma once

#include <array>
#include <cstdint>

namespace meshtrain::parallel {

/// An axis of the mesh, and how the names of its groups begin.
struct Axis {
  const char* name;
  const char* groups;
};
enum AxisIndex : uint8_t { kPp, kDdp, kFsdp, kCp, kTp, kEp, kAxisCount };
constexpr std::array<Axis, kAxisCount> kAxes{{{"pp", "pp"},
                                              {"ddp", "replicas"},
                                              {"fsdp", "fsdp"},
                                              {"cp", "cp"},
                                              {"tp", "tp"},
                                              {"ep", "ep"}}};

}  // namespace meshtrain::parallel
