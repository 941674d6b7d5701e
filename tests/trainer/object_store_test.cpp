// Runs whose checkpoints lie in a Storage that cannot rename, as a bucket cannot.

#include <map>
#include <set>

#include "checkpoint/folder.h"
#include "io/storage.h"
#include "job/parse.h"
#include "job/resolve.h"
#include "tests/support/program.h"
#include "tests/support/ranks.h"
#include "trainer/train.h"

namespace meshtrain::test {
namespace {

/// A map of objects in memory. The runs below save in the foreground, so it needs no mutex.
class MemoryStore final : public io::Storage {
 public:
  using Objects = std::map<io::Path, std::shared_ptr<const std::string>>;

  explicit MemoryStore(Objects initial = {}) : objects(std::move(initial)) {}

  [[nodiscard]] std::vector<std::string> list(const io::Path& folder) const override {
    std::set<std::string> names;
    for (const auto& [path, contents] : objects) {
      if (lies_in(path, folder)) names.insert(*path.lexically_relative(folder).begin());
    }
    return {names.begin(), names.end()};
  }

  [[nodiscard]] std::optional<io::StoredObject> open(const io::Path& path) const override {
    if (!objects.contains(path)) return std::nullopt;
    const auto read = [path, contents = objects.at(path)](int64_t at, void* into, int64_t bytes) {
      if (at + bytes > std::ssize(*contents)) throw InputError(path.string(), " is cut short");
      contents->copy(static_cast<char*>(into), bytes, at);
    };
    return io::StoredObject{.path = path, .size = std::ssize(*objects.at(path)), .read_into = read};
  }

  void put(const io::Path& path, const std::function<void(const io::Path&)>& write) override {
    const TempFolder staging;
    write(staging / "object");
    history.push_back(objects);
    objects[path] = std::make_shared<const std::string>(io::read_file(staging / "object"));
  }

  void remove(const io::Path& path) override {
    for (const auto& [name, contents] : Objects(objects)) {
      if (name != path && !lies_in(name, path)) continue;
      history.push_back(objects);
      objects.erase(name);
    }
  }

  Objects objects;
  std::vector<Objects> history;  ///< What a kill before each change would have left.

 private:
  static bool lies_in(const io::Path& path, const io::Path& folder) {
    return path.native().starts_with(folder.native() + "/");
  }
};

class ObjectStore : public SmallRun {
 protected:
  using Steps = std::vector<int64_t>;

  /// Trains in this process, with the checkpoints under `bucket()` of the storage.
  void train_on(const std::shared_ptr<io::Storage>& storage, const std::string& name,
                const std::string& flags = "") const {
    Arguments arguments =
        train(name, flags + " --job.device=cpu") +
        Arguments{"--training.token_cache", folder / "tokens", "--checkpoint.folder", bucket()};
    job::Config config =
        job::load_config(folder / "config.toml", job::extract_overrides(arguments));
    config.checkpoint.storage = storage;
    parallel::World world;
    const trainer::Process process{.device = at::kCPU, .ranks_on_this_machine = 1};
    EXPECT_EQ(trainer::train(job::resolve_job(config, 1), world, process, {}), 0);
  }

  [[nodiscard]] io::Path bucket() const { return folder / "bucket"; }
  [[nodiscard]] Steps steps_in(const std::shared_ptr<io::Storage>& storage) const {
    return checkpoint::CheckpointFolder(bucket(), storage).steps();
  }
};

// A run sets up the threads of its process, so each test has a process to itself.

TEST_F(ObjectStore, ARunSavesResumesPrunesAndRollsBack) {
  on_ranks(1, [&](parallel::World& /*world*/) {
    train_on(io::local_storage(), "calm", "--checkpoint.no_enable");
    const auto store = std::make_shared<MemoryStore>();
    train_on(store, "run", "--training.steps=5");
    EXPECT_EQ(steps_in(store), (Steps{5, 4}));
    const auto saved_first = store->objects.at(bucket() / "step-5/index.h5");
    train_on(store, "run", "--checkpoint.keep_latest_k=2");
    EXPECT_EQ(steps_in(store), (Steps{12, 8, 5}));
    EXPECT_EQ(store->objects.at(bucket() / "step-5/index.h5"), saved_first);
    expect_same_run(metrics("run"), metrics("calm"), 0);

    train_on(store, "run", "--checkpoint.load_step=5 --training.steps=7");
    EXPECT_EQ(steps_in(store), (Steps{7, 5}));
    const checkpoint::CheckpointFolder abandoned(folder / "run/abandoned-1/checkpoint", store);
    ASSERT_EQ(abandoned.steps(), (Steps{12, 8}));
    EXPECT_EQ(join(abandoned.open(12).verify()), "");
    EXPECT_FALSE(std::filesystem::exists(bucket()));

    const report::LaunchLog launches = report::LaunchLog::of_run(folder / "run");
    const std::vector<report::LaunchSpan> spans = launches.spans();
    ASSERT_EQ(spans.size(), 2);
    EXPECT_EQ((Steps{spans[0].last_step, spans[1].last_step}), (Steps{5, 7}));
    EXPECT_EQ(spans[1].launch->start.path, (bucket() / "step-5").string());
  });
}

TEST_F(ObjectStore, ASaveThatIsCutOffBeforeItsIndexIsNotSeen) {
  on_ranks(1, [&](parallel::World& /*world*/) {
    const auto calm = std::make_shared<MemoryStore>();
    train_on(calm, "calm", "--checkpoint.keep_latest_k=2");
    std::shared_ptr<MemoryStore> cut_off;
    for (const MemoryStore::Objects& left : calm->history) {
      const auto store = std::make_shared<MemoryStore>(left);
      const checkpoint::CheckpointFolder checkpoints(bucket(), store);
      for (const int64_t number : checkpoints.steps())
        EXPECT_EQ(join(checkpoints.open(number).verify()), "");
      if (left.contains(bucket() / "step-8/shard-00000.h5") && steps_in(store) == Steps{4})
        cut_off = store;
    }
    ASSERT_NE(cut_off, nullptr) << "step 8 was seen as soon as its shard was there";

    train_on(cut_off, "resumed", "--checkpoint.interval=100");
    ASSERT_EQ(metrics("resumed").size(), 8);
    expect_same_run(metrics("resumed"), metrics("calm"), 0, 5);
    EXPECT_EQ(cut_off->list(bucket()), (std::vector<std::string>{"step-12", "step-4"}));
  });
}

}  // namespace
}  // namespace meshtrain::test
