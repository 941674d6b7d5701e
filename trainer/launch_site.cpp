#include "trainer/launch_site.h"

#include <torch/version.h>

#include <set>

#include "device/cpu.h"
#include "device/gpu.h"
#include "device/threads.h"
#include "diagnostics/stamp.h"

namespace meshtrain::trainer {

report::LaunchSite launch_site(const Process& process, const parallel::Group& world_group) {
  std::error_code deleted;
  report::LaunchSite site{.command = process.command_line,
                          .directory = std::filesystem::current_path(deleted),
                          .build = {.version = process.version,
                                    .commit = process.commit,
                                    .libtorch = TORCH_VERSION,
                                    .instruction_set = device::name_of(device::instruction_set())},
                          .ranks = world_group.size(),
                          .threads = device::thread_count()};
  if (process.device.is_cuda())
    site.build.gpu = device::gpu_properties(process.device.index()).name;
  std::set<std::string> seen;
  for (const std::string& host : world_group.collect(host_name())) {
    if (seen.insert(host).second) site.hosts.push_back(host);
  }
  return site;
}

}  // namespace meshtrain::trainer
