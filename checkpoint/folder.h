#pragma once

#include <cstdint>
#include <vector>

#include "io/file.h"

namespace meshtrain::checkpoint {

/// The folder that holds a run's `step-N` folders. One gets or loses that name in a single rename.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(io::Path path) : path_(std::move(path)) {}

  [[nodiscard]] const io::Path& path() const { return path_; }
  [[nodiscard]] io::Path path_of(int64_t step) const;
  /// The newest first.
  [[nodiscard]] std::vector<int64_t> steps() const;

  /// Where a checkpoint is written before it is whole.
  [[nodiscard]] io::Path draft() const { return path_ / ".draft"; }
  /// Makes an empty draft, and removes what an interrupted run left.
  void start_draft() const;
  /// Syncs the draft and renames it, in place of any checkpoint of that step.
  void publish_draft(int64_t step) const;
  void discard_draft() const;

  /// Of the checkpoints up to `newest`, deletes all but the `keep_latest` last and the multiples of
  /// `keep_every`. Zero turns either off.
  void prune(int64_t newest, int64_t keep_latest, int64_t keep_every) const;

 private:
  void move_to_trash(const io::Path& path) const;
  void empty_trash() const;

  io::Path path_;
};

/// Takes a `step-N` folder, or a dump folder or checkpoint folder for its newest.
io::Path find_checkpoint(const io::Path& path);

}  // namespace meshtrain::checkpoint
