#include "device/cgroup.h"

#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

TEST(CgroupLimits, AreTheLeastAlongThePathOfTheProcess) {
  const TempFolder root;
  const auto put = [&](const std::string& name, const std::string& contents) {
    io::make_folder((root / name).parent_path());
    io::replace_file(root / name, contents);
  };
  const auto limits = [&] { return device::CgroupLimits::of_this_process(root.path()); };
  EXPECT_EQ(limits().memory_bytes, INFINITY);
  put("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(limits().cores, 8);

  put("proc/self/cgroup", "1:name=systemd:/other\n0::/slurm/job_7/step_0\n");
  put("sys/fs/cgroup/other/memory.max", "1\n");
  put("sys/fs/cgroup/slurm/job_7/memory.max", "8589934592\n");
  put("sys/fs/cgroup/slurm/job_7/cpu.max", "max 100000\n");
  put("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n");
  put("sys/fs/cgroup/slurm/job_7/step_0/cpu.max", "150000 100000\n");
  EXPECT_EQ(limits().memory_bytes, 0x1p33);
  EXPECT_EQ(limits().cores, 1.5);
}

}  // namespace
}  // namespace meshtrain::test
