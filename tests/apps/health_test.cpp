// Steps that are skipped, and the warnings of a run that does not learn.

#include "checkpoint/reader.h"
#include "checkpoint/safetensors.h"
#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

class Health : public SmallRun {
 protected:
  /// Flags that start from the initial weights, with one Hugging Face tensor edited.
  Arguments starting_with(const std::string& name, const std::function<void(at::Tensor&)>& edit,
                          const std::string& flags = "") {
    std::filesystem::remove_all(folder / "edited");
    succeed(train("source", "--training.steps=0 " + flags));
    succeed({"export", folder / "source", folder / "edited", "--dtype", "float32"});
    const checkpoint::SafetensorsReader reader(folder / "edited");
    std::vector<checkpoint::TensorToWrite> tensors;
    for (const std::string& each : reader.names()) {
      at::Tensor values = reader.read_rows(each, 0, reader.shape(each).at(0));
      if (each == name) edit(values);
      tensors.push_back(
          {.name = each, .shape = values.sizes().vec(), .values = [values] { return values; }});
    }
    std::filesystem::remove(folder / "edited/model.safetensors");
    io::Outputs outputs({.force = true});
    checkpoint::write_safetensors(folder / "edited", tensors, at::kFloat, INT32_MAX, outputs);
    outputs.publish();
    return {"--checkpoint.initial_load_in_hf", "--checkpoint.initial_load_path", folder / "edited"};
  }

  [[nodiscard]] std::vector<double> skipped_steps(const std::string& name) const {
    std::vector<double> steps;
    for (const MetricsRow& row : metrics(name)) {
      if (row.contains("skipped")) steps.push_back(row.at("step"));
    }
    return steps;
  }
};

TEST_F(Health, ANonFiniteStepIsSkippedOnAllRanksAndTheRunGoesOn) {
  std::vector<uint16_t> ids((24 * 12 * 6) + 1);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = i * i % 97;
  ids[(24 * 25) + 5] = 200;  // in one sample of step 3
  const Arguments flags =
      starting_with("model.embed_tokens.weight", [](at::Tensor& rows) { rows[200].fill_(NAN); }) +
      words("--training.no_shuffle --training.steps=6 --checkpoint.no_enable") +
      Arguments{"--training.dataset_path", folder.write("tokens.bin", bytes_of(ids))};
  for (const std::string layout : {"fsdp=1", "fsdp=2,tp=2"}) {
    EXPECT_TRUE(contains(succeed(train(layout) + flags + on_layout(layout)).err,
                         {"warning: step 3 is skipped"}));
    EXPECT_EQ(skipped_steps(layout), std::vector<double>{3});
  }
  expect_same_run({metrics("fsdp=2,tp=2").back()}, {metrics("fsdp=1").back()}, 1e-4);
}

TEST_F(Health, SeveralInARowStopTheRunAndNameTheParameter) {
  const Arguments spoiled = starting_with("model.layers.1.mlp.down_proj.weight",
                                          [](at::Tensor& rows) { rows[36][52].fill_(NAN); });
  EXPECT_TRUE(ends_with_error(
      run(train("run", "--checkpoint.interval=1 --metrics.log_freq=100") + spoiled +
          on_layout("pp=2,fsdp=2") + words("--training.local_batch_size=2")),
      1, {"step 3 has", "3 skipped in a row", "not finite is layers.1.feed_forward.w2.weight"}));
  EXPECT_EQ(skipped_steps("run"), (std::vector<double>{1, 2, 3}));
  EXPECT_TRUE(saved_steps("run").empty());
}

TEST_F(Health, AnOverflowIsTracedToItsBlockAndOperationOnAnyMesh) {
  struct Case {
    std::string weight;
    double value;
    std::string operation;
  };
  // The first and the last stay finite until the next block's norm squares them.
  const std::vector<Case> cases{
      {"mlp.down_proj", 1e38, "the output of layers.2.feed_forward.w2 is above"},
      {"self_attn.k_proj", INFINITY, "the output of layers.2.attention.wk is not finite"},
      {"post_attention_layernorm", 1e12, "the input of layers.2.feed_forward.w2 is above"}};
  const std::string deep = "--model.n_layers=4 --checkpoint.no_enable ";
  for (const Case& one : cases) {
    const Arguments spoiled = starting_with(
        "model.layers.2." + one.weight + ".weight",
        [&](at::Tensor& values) { values.slice(0, -3).fill_(one.value); }, "--model.n_layers=4");
    for (const std::string layout : {"fsdp=1", "pp=2,tp=2"}) {
      const Result result = run(train("run", deep + "--activation_checkpoint.mode=full") + spoiled +
                                on_layout(layout));
      EXPECT_TRUE(ends_with_error(
          result, 1, {"step 1 is skipped", "It began in block 2, in forward: " + one.operation}));
      EXPECT_FALSE(contains(result.err, {"tok_embeddings"}));
    }
  }
}

TEST_F(Health, LayerStatisticsAreTheSameOnEveryMeshAndChangeNothing) {
  const std::string flags =
      "--training.steps=4 --training.local_batch_size=2 --model.tie_embeddings "
      "--model.document_mask ";
  const std::string watched = flags + "--metrics.layer_stats_freq=2 ";
  succeed(train("plain", flags));
  succeed(train("one", watched));
  expect_same_tensors(step("one", 4), step("plain", 4));
  const MetricsRow expected = metrics("one").at(3);
  EXPECT_EQ(expected.size() - metrics("one").at(2).size(), (4 * 3) + 3 + 2);
  for (const auto& [layout, options] : std::map<std::string, std::string>{
           {"ddp=2,tp=3", "--activation_checkpoint.mode=full"},
           {"fsdp=2,cp=2", "--parallelism.context_parallel_rotate_method=alltoall"},
           {"pp=2,tp=2", "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble"},
           {"pp=2,cp=2", "--metrics.log_freq=100"}}) {
    succeed(train(layout, watched + options) + on_layout(layout));
    const MetricsRow actual = metrics(layout).back();
    for (const auto& [field, value] : expected) {
      if (field.find('/') == std::string::npos || field.starts_with("seconds/") ||
          field.starts_with("memory_gib/"))
        continue;
      EXPECT_NEAR(actual.at(field) / value, 1, 1e-4) << layout << " " << field;
    }
  }
}

// In bfloat16 the ring rounds each part of attention's output, which moves a deep layer's largest
// logit by percents. So float32 is held to one rank, and bfloat16 to the same ring.
TEST_F(Health, APipelineAndARingChangeTheLargestLogitOnlyByRounding) {
  const std::string flags =
      "--training.steps=1 --training.local_batch_size=1 --metrics.layer_stats_freq=1 "
      "--model.n_layers=7 --model.init_std=0.15 --model.document_mask --model.eos_id=32 "
      "--checkpoint.no_enable --parallelism.context_parallel_rotate_method=alltoall "
      "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble --debug.cpu_bfloat16=on ";
  for (const auto& [dtype, reference] : {std::pair("float32", "cp=1"), {"bfloat16", "cp=2"}}) {
    const std::string prefix = concat(dtype, "-");
    const std::string in_dtype = concat(flags, "--training.mixed_precision_param=", dtype);
    const auto first_step = [&](const std::string& layout) {
      const std::string name = prefix + layout;
      succeed(train(name, in_dtype) + on_layout(layout));
      return metrics(name).back();
    };
    const MetricsRow expected = first_step(reference);
    const MetricsRow actual = first_step("pp=2,cp=2");
    for (int layer = 0; layer < 7; ++layer) {
      const std::string field = concat("max_attention_logit/layers.", layer);
      EXPECT_NEAR(actual.at(field) / expected.at(field), 1, 2e-5) << dtype << " " << field;
    }
  }
}

TEST_F(Health, LayerStatisticsAreThoseOfTheCheckpointsAndOfTheStep) {
  succeed(train("run", "--training.steps=2 --checkpoint.interval=1 --metrics.layer_stats_freq=2"));
  const MetricsRow row = metrics("run").back();
  checkpoint::Reader before(step("run", 1));
  checkpoint::Reader after(step("run", 2));
  double weights = 0;
  double update = 0;
  for (const auto& [name, stored] : after.manifest().tensors) {
    if (!name.starts_with("model/layers.1.")) continue;
    const at::Tensor now = after.read_whole(name).to(at::kDouble);
    weights = std::hypot(weights, now.norm().item<double>());
    update = std::hypot(update, now.sub(before.read_whole(name)).norm().item<double>());
  }
  EXPECT_NEAR(row.at("weight_norm/layers.1") / weights, 1, 1e-5);
  EXPECT_NEAR(row.at("update_norm/layers.1") / update, 1, 1e-5);
  double gradients = 0;
  for (const auto& [field, value] : row) {
    if (field.starts_with("grad_norm/")) gradients = std::hypot(gradients, value);
  }
  EXPECT_NEAR(gradients / row.at("grad_norm"), 1, 1e-5);
}

TEST_F(Health, ASkippedStepHasTheNormsOfHugeWeightsAndNoExpertLoad) {
  const std::string flags = "--model.name=mixtral --model.num_experts=4 ";
  const Arguments huge = starting_with(
      "model.layers.0.self_attn.o_proj.weight", [](at::Tensor& rows) { rows.fill_(1e30); }, flags);
  succeed(train("run", flags + "--training.steps=1 --metrics.layer_stats_freq=1 --nproc 2") + huge);
  const MetricsRow row = metrics("run").at(0);
  EXPECT_TRUE(row.contains("skipped"));
  EXPECT_TRUE(std::isnan(row.at("expert_load")));
  EXPECT_NEAR(row.at("weight_norm/layers.0") / (1e30 * std::sqrt(37 * 60)), 1, 1e-5);
}

TEST_F(Health, WeightsThatAnUpdateMadeInfiniteAreNotSaved) {
  EXPECT_TRUE(
      ends_with_error(run(train("run", "--nproc 2 --optimizer.lr=1e40 --checkpoint.interval=1")), 1,
                      {"step 1 is not saved", "tok_embeddings.weight"}));
  EXPECT_TRUE(saved_steps("run").empty());
}

TEST_F(Health, ASpikeIsSkippedAndChangesNoWeight) {
  succeed(train("untrained", "--training.steps=0"));
  const std::string limit = "--nproc 2 --training.skip_grad_norm_above=1e-3 --training.steps=";
  EXPECT_TRUE(contains(succeed(train("run", limit + "2")).err,
                       {"step 2 is skipped", "training.skip_grad_norm_above = 0.001"}));
  for (const std::string name : {"untrained", "run"}) {
    succeed({"export", folder / name, folder / (name + "-hf"), "--dtype", "float32"});
  }
  EXPECT_EQ(io::read_file(folder / "run-hf/model.safetensors"),
            io::read_file(folder / "untrained-hf/model.safetensors"));
  EXPECT_TRUE(ends_with_error(run(train("stopped", limit + "9")), 1, {"The largest gradient is "}));
}

TEST_F(Health, ALastSaveAfterASkippedStepPushesNoCheckpointOut) {
  const std::string flags = "--checkpoint.keep_latest_k=1 --training.steps=";
  succeed(train("whole"));
  copy_step("whole", 4, "run");
  succeed(train("run", flags + "5 --training.skip_grad_norm_above=1e-3"));
  EXPECT_EQ(saved_steps("run"), (std::vector<int64_t>{5, 4}));
}

TEST_F(Health, AGradientThatStaysZeroAndAFlatLossGetAWarningEach) {
  const std::string flags =
      "--training.steps=60 --training.global_batch_size=2 --checkpoint.no_enable "
      "--lr_scheduler.total_steps=60 ";
  EXPECT_EQ(succeed(train("sound", flags)).err, "");
  // With no way out of an attention block, the weights inside it get no gradient.
  const Arguments blocked = starting_with("model.layers.1.self_attn.o_proj.weight",
                                          [](at::Tensor& rows) { rows.zero_(); });
  const std::string err = succeed(train("run", flags + "--optimizer.lr=0") + blocked).err;
  EXPECT_TRUE(contains(
      err, {"the gradient of layers.1.attention", "and 3 more stays zero", "the loss stays flat"}));
  EXPECT_EQ(std::ranges::count(err, '\n'), 2) << err;
}

// A head this large cannot be balanced by two small blocks.
TEST_F(Health, ARankThatIsAlwaysTheSlowestIsNamedOnce) {
  const std::string err = succeed(train("run",
                                        "--model.vocab_size=60000 --training.steps=30 "
                                        "--training.local_batch_size=12 --checkpoint.no_enable "
                                        "--lr_scheduler.total_steps=30") +
                                  on_layout("pp=2"))
                              .err;
  EXPECT_TRUE(contains(err, {"warning: rank 1 was the slowest"}));
  EXPECT_EQ(std::ranges::count(err, '\n'), 1) << err;
}

}  // namespace
}  // namespace meshtrain::test
