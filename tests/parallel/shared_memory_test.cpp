#include <ATen/ops/zeros.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <fstream>

#include "diagnostics/error.h"
#include "kernels/detail/fallbacks.h"
#include "tests/support/checks.h"
#include "tests/support/ranks.h"

namespace meshtrain::test {
namespace {

/// The files that this process maps so that others see its writes.
std::vector<std::string> shared_mappings() {
  std::vector<std::string> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" rw-s ") != std::string::npos) files.push_back(line.substr(line.find('/')));
  }
  return files;
}

/// As the profile of a container does.
void forbid_reading_other_processes() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{.len = rules.size(), .filter = rules.data()};
  ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(SharedMemory, TakesNoRoomInAnyFileSystem) {
  on_ranks(2, [](parallel::World& world) {
    const parallel::Group group = world.everyone("test");
    if (!kernels::take_fallbacks().empty()) GTEST_SKIP() << "this machine forbids it";
    EXPECT_EQ(shared_mappings(), std::vector<std::string>{"/memfd:meshtrain (deleted)"});
  });
}

TEST(SharedMemory, AllRanksTakeGlooAndSaySoIfOneMayNotReadTheOthers) {
  on_ranks(3, [](parallel::World& world) {
    if (world.rank() == 1) forbid_reading_other_processes();
    const parallel::Group group = world.everyone("test");
    EXPECT_TRUE(shared_mappings().empty());
    EXPECT_TRUE(contains(kernels::take_fallbacks().at(0), {"sockets", "process_vm_readv"}));
    const at::Tensor sum = at::zeros({1}).add(group.rank());
    group.all_reduce(sum)();
    EXPECT_EQ(sum.item<int>(), 3);
  });
}

}  // namespace
}  // namespace meshtrain::test
