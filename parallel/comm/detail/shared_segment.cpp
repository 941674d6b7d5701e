#include "parallel/comm/detail/shared_segment.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <system_error>

#include "diagnostics/text.h"
#include "kernels/detail/fallbacks.h"

namespace meshtrain::parallel {
namespace {

/// The same for processes of one running kernel that see each other's ids. Those with networks of
/// their own count as machines of their own.
std::string this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code absent;
  return concat(boot, std::filesystem::read_symlink("/proc/self/ns/pid", absent).string(),
                std::filesystem::read_symlink("/proc/self/ns/net", absent).string());
}

/// Returns whether all ranks said yes.
bool all_agree(const Membership& membership, const std::string& question, bool yes) {
  constexpr int64_t kNo = int64_t{1} << 32;
  c10d::Store& store = *membership.store;
  const int64_t votes = store.add(question + "/votes", yes ? 1 : 1 + kNo);
  // The last group's answers would have this one map whatever file has its descriptor now.
  if (votes % kNo > membership.size) throw std::logic_error("two groups have the same name");
  if (votes % kNo == membership.size) store.set(question, votes < kNo ? "yes" : "no");
  return store.get_to_str(question) == "yes";
}

constexpr int kPidfdOpen = 434;  // the system call, which a wheel's kernel headers are too old for

using CopyCall = decltype(&::process_vm_readv);

void copy_with(CopyCall call, pid_t other, void* here, uint64_t there, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const iovec local{static_cast<char*>(here) + done, bytes - done};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is no pointer of this process
    const iovec remote{reinterpret_cast<void*>(there + done), bytes - done};
    const ssize_t copied = call(other, &local, 1, &remote, 1, 0);
    if (copied <= 0)
      throw std::system_error(errno, std::generic_category(), "another rank's memory");
    done += copied;
  }
}

}  // namespace

std::shared_ptr<SharedSegment> SharedSegment::join(const Membership& membership, size_t bytes) {
  c10d::Store& store = *membership.store;
  if (membership.rank == 0) store.set("machine", this_machine());
  if (!all_agree(membership, "one machine", store.get_to_str("machine") == this_machine()))
    return nullptr;
  io::Descriptor memory;
  if (membership.rank == 0) {
    memory = io::Descriptor(::memfd_create("meshtrain", MFD_CLOEXEC));
    const bool made = ::ftruncate(memory.get(), static_cast<off_t>(bytes)) == 0;
    store.set("segment", made ? concat("/proc/", ::getpid(), "/fd/", memory.get()) : "none");
    if (!made) memory = io::Descriptor();
  } else if (const std::string path = store.get_to_str("segment"); path != "none") {
    memory = io::Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  }
  auto segment = std::make_shared<SharedSegment>(memory, bytes);
  const bool reaches = segment->reach_all(membership);
  if (all_agree(membership, "reached", reaches && segment->data_ != MAP_FAILED)) return segment;
  kernels::note_fallback(
      "ranks on one machine talk through sockets, because they may not read each other's memory. "
      "That needs Linux 5.3, a kernel.yama.ptrace_scope of at most 1, and a container that allows "
      "process_vm_readv");
  return nullptr;
}

SharedSegment::SharedSegment(const io::Descriptor& memory, size_t bytes)
    : bytes_(bytes),
      data_(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0)) {}

SharedSegment::~SharedSegment() {
  if (data_ != MAP_FAILED) ::munmap(data_, bytes_);
}

bool SharedSegment::reach_all(const Membership& membership) {
  // Yama lets only a process's ancestors at its memory. This adds the launcher's other children.
  ::prctl(PR_SET_PTRACER, ::getppid());
  c10d::Store& store = *membership.store;
  store.set(concat("process/", membership.rank),
            concat(::getpid(), " ", reinterpret_cast<uint64_t>(&probe_)));
  try {
    for (int rank = 0; rank < membership.size; ++rank) {
      pid_t id = 0;
      uint64_t address = 0;
      std::istringstream(store.get_to_str(concat("process/", rank))) >> id >> address;
      processes_.push_back({id, io::Descriptor(static_cast<int>(::syscall(kPidfdOpen, id, 0)))});
      if (processes_.back().handle.get() < 0) return false;
      uint64_t copy = 0;
      read(rank, address, &copy, sizeof(copy));
      write(rank, &copy, address, sizeof(copy));
    }
  } catch (const std::system_error&) {
    return false;
  }
  return true;
}

bool SharedSegment::is_alive(int rank) const {
  pollfd exit{.fd = processes_.at(rank).handle.get(), .events = POLLIN};
  return ::poll(&exit, 1, 0) <= 0;
}

void SharedSegment::read(int rank, uint64_t from, void* to, size_t bytes) const {
  copy_with(::process_vm_readv, processes_.at(rank).id, to, from, bytes);
}

void SharedSegment::write(int rank, void* from, uint64_t to, size_t bytes) const {
  if (!is_alive(rank)) throw std::system_error(ESRCH, std::generic_category(), "another rank");
  copy_with(::process_vm_writev, processes_.at(rank).id, from, to, bytes);
}

}  // namespace meshtrain::parallel
