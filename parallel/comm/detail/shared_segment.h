#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "io/file.h"
#include "parallel/comm/backends.h"

namespace meshtrain::parallel {

/// Some memory that the ranks of a group all map, and their access to each other's own memory. It
/// has no name in any file system, so it needs no room in /dev/shm, and a kill leaves nothing.
class SharedSegment {
 public:
  /// All ranks call it. It returns zeroed memory on all of them, or null on all: if they are not on
  /// one machine, or if its kernel or container does not let them reach each other.
  static std::shared_ptr<SharedSegment> join(const Membership& membership, size_t bytes);

  SharedSegment(const io::Descriptor& memory, size_t bytes);
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] bool is_alive(int rank) const;
  // These copy between this process and another rank's, in one pass (cross-memory attach). They
  // throw if that rank has gone.
  void read(int rank, uint64_t from, void* to, size_t bytes) const;
  void write(int rank, void* from, uint64_t to, size_t bytes) const;

 private:
  struct Process {
    pid_t id;
    io::Descriptor handle;  ///< unlike the id, it never comes to mean another process
  };

  /// What a rank tells the others of itself. It lies in the segment, which only the user's own
  /// processes can write, and not in the store, which anyone who reaches its port can.
  struct Card {
    pid_t id;
    pid_t launcher;
    uint64_t probe;  ///< the others copy it in this rank's memory, to find out whether they may
    uint64_t probe_address;
  };

  [[nodiscard]] bool reach_all(const Membership& membership, std::span<Card> cards);

  size_t bytes_;
  void* data_;
  std::vector<Process> processes_;
  std::shared_ptr<void> permission_;  ///< for the other ranks to reach this one
};

}  // namespace meshtrain::parallel
