#include "trainer/state/saver.h"

#include "tests/support/parity.h"
#include "tests/support/ranks.h"

namespace meshtrain::test {
namespace {

// Rank 1 joins the save only after rank 0 has changed its weights, so rank 0 writes after that.
TEST(Saver, ABackgroundSaveRecordsTheStateOfItsOwnStep) {
  on_ranks(2, [](parallel::World& world) {
    const TempFolder own;
    const parallel::Group turns = world.everyone("test");
    trainer::Config config = small_config(
        "fsdp=2", "--job.device=cpu --checkpoint.enable --checkpoint.async_mode=async");
    config.job.dump_folder = turns.share(own.path())[0];
    config.training.dataset_path = own.write("tokens.bin", std::string(400, '\0'));
    const trainer::Job job = trainer::prepare_job(config, {.total = 2, .on_this_machine = 2}, {});
    trainer::Engine engine(job.config, world, at::kFloat);
    engine.sharded().initialize(1);
    const parallel::FullStateDict before = whole_weights(engine, world);

    trainer::Saver saver(job, engine, world.everyone("checkpoints"), {});
    if (world.rank() == 1) turns.barrier();
    saver.save({.step = 1});
    engine.sharded().initialize(2);
    if (world.rank() == 0) turns.barrier();
    saver.finish();

    checkpoint::Reader reader(trainer::checkpoint_folder(job.config).path_of(1));
    for (const auto& [name, weight] : before) {
      EXPECT_TRUE(identical(reader.read_whole(trainer::kModelPrefix + name), weight)) << name;
    }
    turns.barrier();
  });
}

}  // namespace
}  // namespace meshtrain::test
