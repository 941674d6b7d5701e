#pragma once

#include <memory>
#include <vector>

#include "io/folder_lock.h"
#include "job/job_spec.h"
#include "parallel/comm/group.h"
#include "report/sink.h"

namespace meshtrain::job {

/// The file in the dump folder that gets a copy of the terminal's lines.
constexpr const char* kLogFile = "meshtrain.log";

/// A run's hold on its dump folder and its checkpoint folder, which keeps it from harming the files
/// of another run.
class DumpFolder {
 public:
  /// Rank 0 locks both folders, since runs with different dump folders may share a checkpoint
  /// folder. It refuses one that is in use, or whose checkpoints have changed since `spec.start`
  /// was chosen. `spec` must outlive this.
  DumpFolder(const JobSpec& spec, int rank);

  [[nodiscard]] io::Path path() const { return spec_->run.dump_folder; }
  /// Readies the folder for a run that has restored `step` and computes in `dtype`: it sets another
  /// run's log aside, settles a rollback, writes the resolved config, whose keys it returns, and
  /// records the launch. Only rank 0 calls it, before the metrics are opened.
  [[nodiscard]] io::Table open(int64_t step, c10::ScalarType dtype, report::LaunchSite site,
                               const Log& log);
  /// Records how the launch has ended, if this rank has opened the folder. It only warns if it
  /// cannot, since the next launch makes up for it.
  void close(report::Sink::Ending ending, int64_t step, const Log& log);
  /// Keeps later launches from resuming after a source has changed, if its fingerprint might not
  /// show the change. Any rank may call it.
  void note_changed_data(const std::string& change) const;

  /// Throws if another run has taken one of the folders over.
  void confirm_locks() const;
  void release_locks();

 private:
  const JobSpec* spec_;
  std::vector<std::unique_ptr<io::FolderLock>> locks_;
  std::optional<report::LaunchLog> launches_;
};

/// Refuses a run that would put its config and its log beside checkpoints that it does not resume,
/// that would resume a run which began with other weights than it asks for, or that
/// `note_changed_data` keeps stopped.
void check_dump_folder(const Config& config, const StartingPoint& start);

}  // namespace meshtrain::job
