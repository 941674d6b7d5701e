#include "parallel/comm/detail/shared_segment.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <sstream>
#include <system_error>
#include <utility>

#include "diagnostics/text.h"
#include "kernels/detail/fallbacks.h"

namespace meshtrain::parallel {
namespace {

/// Returns a name that is equal for processes of one running kernel that see each other's ids.
/// Processes in separate networks count as separate machines.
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

constexpr const char* kSegmentName = "meshtrain";

/// Opens the segment that `place` gives as a process and a descriptor. That text comes from the
/// store, so anything but a segment of the right size is left alone.
io::Descriptor open_segment(const std::string& place, size_t bytes) {
  pid_t process = 0;
  int number = -1;
  std::istringstream(place) >> process >> number;
  const io::Descriptor found(
      ::open(concat("/proc/", process, "/fd/", number).c_str(), O_PATH | O_CLOEXEC));
  const std::string link = concat("/proc/self/fd/", found.get());
  std::error_code absent;
  struct stat status{};
  const bool is_segment = std::filesystem::read_symlink(link, absent) ==
                              concat("/memfd:", kSegmentName, " (deleted)") &&
                          ::fstat(found.get(), &status) == 0 && status.st_uid == ::geteuid() &&
                          std::cmp_equal(status.st_size, bytes);
  return io::Descriptor(is_segment ? ::open(link.c_str(), O_RDWR | O_CLOEXEC) : -1);
}

/// Yama lets only a process's ancestors at its memory. This adds the launcher's other descendants,
/// for as long as any result lives. The setting is one for the whole process, so its count is too.
std::shared_ptr<void> admit_descendants_of(pid_t launcher) {
  static std::mutex mutex;
  static int holders = 0;
  const std::scoped_lock lock(mutex);
  if (holders++ == 0) ::prctl(PR_SET_PTRACER, launcher);
  return {nullptr, [](void*) {
            const std::scoped_lock last(mutex);
            if (--holders == 0) ::prctl(PR_SET_PTRACER, 0UL);
          }};
}

}  // namespace

std::shared_ptr<SharedSegment> SharedSegment::join(const Membership& membership, size_t bytes) {
  c10d::Store& store = *membership.store;
  if (membership.rank == 0) store.set("machine", this_machine());
  if (!all_agree(membership, "one machine", store.get_to_str("machine") == this_machine()))
    return nullptr;
  const size_t before_cards = (bytes + alignof(Card) - 1) / alignof(Card) * alignof(Card);
  const size_t total = before_cards + (membership.size * sizeof(Card));
  io::Descriptor memory;
  if (membership.rank == 0) {
    memory = io::Descriptor(::memfd_create(kSegmentName, MFD_CLOEXEC));
    if (::ftruncate(memory.get(), static_cast<off_t>(total)) != 0) memory = io::Descriptor();
    store.set("segment", concat(::getpid(), " ", memory.get()));
  } else {
    memory = open_segment(store.get_to_str("segment"), total);
  }
  auto segment = std::make_shared<SharedSegment>(memory, total);
  if (all_agree(membership, "mapped", segment->data_ != MAP_FAILED)) {
    auto* cards = reinterpret_cast<Card*>(static_cast<char*>(segment->data_) + before_cards);
    const bool reaches = segment->reach_all(membership, std::span(cards, membership.size));
    if (all_agree(membership, "reached", reaches)) return segment;
  }
  kernels::note_fallback(
      "ranks on one machine talk through sockets, because they may not read each other's memory. "
      "That needs Linux 5.3, a container that allows process_vm_readv, and a "
      "kernel.yama.ptrace_scope of 0, or of 1 if one launcher is the parent of all");
  return nullptr;
}

SharedSegment::SharedSegment(const io::Descriptor& memory, size_t bytes)
    : bytes_(bytes),
      data_(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0)) {}

SharedSegment::~SharedSegment() {
  if (data_ != MAP_FAILED) ::munmap(data_, bytes_);
}

bool SharedSegment::reach_all(const Membership& membership, std::span<Card> cards) {
  Card& own = cards[membership.rank];
  own = {.id = ::getpid(),
         .launcher = membership.launcher,
         .probe_address = reinterpret_cast<uint64_t>(&own.probe)};
  all_agree(membership, "introduced", true);
  // A launcher's descendants are the run's ranks. A shell's are whatever the user starts next.
  const auto is_sibling = [&](const Card& card) { return card.launcher == own.launcher; };
  if (own.launcher != 0 && std::ranges::all_of(cards, is_sibling))
    permission_ = admit_descendants_of(own.launcher);
  all_agree(membership, "admitted", true);
  try {
    for (int rank = 0; rank < membership.size; ++rank) {
      const Card& card = cards[rank];
      processes_.push_back(
          {card.id, io::Descriptor(static_cast<int>(::syscall(kPidfdOpen, card.id, 0)))});
      if (processes_.back().handle.get() < 0) return false;
      uint64_t copy = 0;
      read(rank, card.probe_address, &copy, sizeof(copy));
      write(rank, &copy, card.probe_address, sizeof(copy));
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
