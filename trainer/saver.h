#pragma once

#include <future>
#include <vector>

#include "checkpoint/writer.h"
#include "trainer/restore.h"

namespace meshtrain::trainer {

/// Saves a run's checkpoints, in the foreground or the background, and deletes the old ones.
class Saver {
 public:
  /// `everyone` is for this alone.
  Saver(const Job& job, const Engine& engine, parallel::Group everyone, Log log);

  /// Returns once training may change the state again.
  void save(const Progress& progress);
  /// Throws if a background save has failed by now.
  void poll();
  void finish();
  /// After the last save, for `last_save_in_hf`.
  void export_last(int64_t step) const;

 private:
  [[nodiscard]] checkpoint::Snapshot snapshot_of(const Progress& progress, bool model_only) const;
  void copy_to_staging(std::vector<checkpoint::Part>& parts);
  void write(const checkpoint::Snapshot& snapshot) const;

  const Job* job_;
  const Engine* engine_;
  parallel::Group everyone_;
  Log log_;
  std::vector<at::Tensor> staging_;
  std::future<void> writing_;  ///< last, so that it ends before the rest goes
};

}  // namespace meshtrain::trainer
