#include "trainer/setup/agreement.h"

#include <algorithm>

#include "io/hash.h"
#include "trainer/config/format.h"
#include "trainer/config/parse.h"

namespace meshtrain::trainer {
namespace {

struct Disagreement {
  int64_t rank;
  std::string first;  ///< rank 0's
  std::string other;
};

/// Among thousands of ranks, only hashes go round while all is well.
std::optional<Disagreement> compare(const std::string& own, const parallel::Group& everyone) {
  const std::vector<std::string> hashes = everyone.share(io::to_hex(io::hash(own)));
  const auto odd =
      std::ranges::find_if(hashes, [&](const std::string& hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return std::nullopt;
  const std::vector<std::string> texts = everyone.share(own);
  return Disagreement{
      .rank = odd - hashes.begin(), .first = texts[0], .other = texts[odd - hashes.begin()]};
}

void expect_same(const char* what, const std::string& own, const char* advice,
                 const parallel::Group& everyone) {
  if (const auto odd = compare(own, everyone)) {
    throw InputError("rank ", odd->rank, " has ", what, odd->other, ", but rank 0 has ", odd->first,
                     ". ", advice);
  }
}

/// Without what each machine may have in a place of its own.
Config shared_part(Config config) {
  config.training.token_cache.clear();
  if (!config.checkpoint.enable) config.job.dump_folder = Config().job.dump_folder;
  return config;
}

}  // namespace

void check_ranks_agree(const Job& job, const std::string& version,
                       const parallel::Group& everyone) {
  expect_same("meshtrain ", version, "Run the same build on each machine", everyone);
  if (const auto odd = compare(to_toml(shared_part(job.config)), everyone)) {
    std::vector<std::string> lines;
    for (const auto& [key, first, other] :
         differences(parse_saved_config(odd->first, "rank 0"),
                     parse_saved_config(odd->other, "another rank"))) {
      lines.push_back(concat(key, " is ", other, ", not ", first));
    }
    throw InputError("the config of rank ", odd->rank,
                     " differs from rank 0's: ", join(lines, "; "));
  }
  expect_same("training data of ", job.data_fingerprint, "Give each machine the same files",
              everyone);
  expect_same("validation data of ", fingerprint_of(job.validation),
              "Give each machine the same files", everyone);
  for (const data::Task& task : job.tasks)
    expect_same("a task of ", task.fingerprint(), "Give each machine the same files", everyone);
  const std::vector<io::Path>& paths = job.start.paths;
  expect_same("",
              paths.empty() ? "nothing to resume from" : paths.front().string() + " to start from",
              "job.dump_folder must be on a file system that all machines share", everyone);
}

}  // namespace meshtrain::trainer
