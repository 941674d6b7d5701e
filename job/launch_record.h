#pragma once

#include "job/config.h"
#include "job/job_spec.h"
#include "report/launches.h"

// What a job says of itself in launches.jsonl.
namespace meshtrain::job {

/// Describes a launch that has restored `step`, and whose config is `as_run`. It holds no secret.
report::Launch launch_record(const JobSpec& spec, const Config& as_run, int64_t step,
                             report::LaunchSite site);

/// Holds a launch of a repeat to its original. It refuses one that starts before the original's
/// steps, and warns of what may change the bits.
void check_against_original(const JobSpec& spec, const report::Launch& launch, const Log& log);

/// Returns the hashes by which the loader knows the data.
report::LaunchData hashes_of(const data::DataSpec& data);
/// Returns a hash of the weights that come from outside the run, or nothing if none do. It reads a
/// checkpoint's index, or evenly spaced spans of each safetensors file.
std::string hash_of_weights(const StartingPoint& start);

}  // namespace meshtrain::job
