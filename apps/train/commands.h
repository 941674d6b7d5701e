#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "inference/generator.h"
#include "job/parse.h"
#include "job/registry.h"
#include "parallel/launch/launch_environment.h"

// Each subcommand's options, and the function that runs it and returns the exit status.
namespace meshtrain::app {

constexpr int kFailed = 1;
constexpr int kRefused = 2;
constexpr int kLayoutFailed = 3;  ///< of a race, whose other layouts are reported

constexpr int kMostRanksOnAMachine = 4096;

std::string version();
/// Returns the commit that the program was built from, or an empty text if that is not known.
const char* source_commit();

/// What every command is given, beside its options.
struct Invocation {
  job::Registry registry;                 ///< It has the built-in entries too.
  std::vector<std::string> command_line;  ///< A launcher starts its ranks with this.
  std::vector<job::Override> overrides;   ///< It is empty for a command that takes no keys.
};

/// The flags of a command that runs on several ranks.
struct LaunchOptions : Invocation {
  std::optional<int> nproc;
  std::optional<int> nnodes;
  std::optional<int> node_rank;
  int max_restarts = 0;
  parallel::MasterChoice master;
};

struct TrainOptions : LaunchOptions {
  std::string config;
  std::string repeat;       ///< The run to repeat, in place of a config.
  std::string repeat_part;  ///< For a rank of a repeat, the file with the number of its part.
};
constexpr const char* kRepeatPartFlag = "--repeat-part";
int run_train(const TrainOptions& options);
/// `run_train` calls this for `--repeat`.
int run_repeat(const TrainOptions& options);

struct CheckOptions : LaunchOptions {
  std::string folder;
  bool json = false;
};
int run_check(const CheckOptions& options);

struct CompareOptions : LaunchOptions {
  std::vector<std::string> runs;  ///< or one config, for a race of layouts
  std::vector<std::string> layouts;
  bool search = false;
  std::optional<double> tolerance;
  std::string html;
  bool json = false;
  bool force = false;
};
int run_compare(const CompareOptions& options);

struct PlanOptions : Invocation {
  std::string config;
  std::optional<int> world_size;
  std::string device = "auto";
  int gpus_per_machine = 8;
  bool search = false;
  bool any_batch = false;
  bool json = false;
  std::string calibration;
};
int run_plan(const PlanOptions& options);

/// How `tokenize` and `eval` read documents.
struct DocumentFlags {
  std::string tokenizer;
  std::string text_field = "text";
  bool text_field_is_given = false;
  std::string table_quoting = "auto";
  bool skip_bad_documents = false;
  bool parse_special_tokens = false;
};

struct TokenizeOptions : DocumentFlags, Invocation {
  std::vector<std::string> inputs;
  std::string output;
  std::optional<int> train_vocab;
  std::optional<int> threads;
  std::optional<int64_t> eos_id;
  bool force = false;
};
int run_tokenize(const TokenizeOptions& options);

struct EvalOptions : DocumentFlags, LaunchOptions {
  std::string checkpoint;
  std::string data;
  std::optional<int64_t> seq_len;
  std::optional<int64_t> samples;
  std::string token_dtype = "auto";
  std::string token_cache;
  bool json = false;
  std::string choices;
  std::string layout;
  std::string dtype = "float32";
};
int run_eval(const EvalOptions& options);

struct SamplesOptions : Invocation {
  std::string run;
  int64_t step = 1;
  bool json = false;
};
int run_samples(const SamplesOptions& options);

struct InspectOptions : Invocation {
  std::string checkpoint;
  bool verify = false;
};
int run_inspect(const InspectOptions& options);

struct ExportOptions : Invocation {
  std::string checkpoint;
  std::string folder;
  std::string dtype = "float32";
  int64_t max_shard_size = 5'000'000'000;
  bool force = false;
  std::vector<std::string> average;  ///< further checkpoints
};
int run_export(const ExportOptions& options);

struct GenerateOptions : Invocation {
  std::string checkpoint;
  std::string prompt;
  std::vector<int> prompt_ids;
  std::string tokenizer;
  int max_new_tokens = 200;
  inference::Sampling sampling{.temperature = 0.8, .top_p = 0.95};
  uint64_t seed = 0;
  bool json = false;
  bool logits = false;
};
int run_generate(const GenerateOptions& options);

/// Tells the user, through the launcher if there is ours, and returns the exit status.
int report_error(const std::exception& error, const std::string& prefix = "");
/// Tells the user a cause that names its rank already.
void report_named(const std::string& cause);
/// Writes one line to standard error.
void print_error(const std::string& message);
std::string message_of(const std::exception& error);
int status_of(const std::exception& error);
/// Exits without the static destructors, in which LibTorch spends a fifth of a short command's
/// time.
[[noreturn]] void exit_now(int status);

}  // namespace meshtrain::app
