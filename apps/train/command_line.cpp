#include "apps/train/command_line.h"

#include <CLI/CLI.hpp>
#include <cctype>
#include <csignal>
#include <iostream>
#include <memory>

#include "apps/train/commands.h"
#include "device/threads.h"
#include "diagnostics/error.h"
#include "io/file.h"
#include "job/format.h"

namespace meshtrain::app {
namespace {

constexpr const char* kCheckpointHelp = "A step-N folder, or a dump folder for its newest";
constexpr const char* kWeightsHelp =
    "A step-N folder, a dump folder for its newest, or a Hugging Face folder";

/// Refuses a URL where a path is wanted.
CLI::Validator local_path(const std::string& argument) {
  return {[argument](const std::string& path) {
            io::refuse_url(path, argument);
            return std::string();
          },
          ""};
}

/// Names the first word that no command takes. Its value, and all later words, may be a password.
std::string describe_unexpected(const CLI::App& app, const std::vector<std::string>& arguments) {
  std::vector<std::string> words = app.remaining(/*recurse=*/true);
  std::erase(words, "--");
  const std::string word = words.empty() ? "" : words.front();
  if (word.starts_with("--")) {
    const auto end = std::ranges::find_if_not(
        word, [](unsigned char one) { return std::isalnum(one) != 0 || one == '-' || one == '_'; });
    return concat("the option ", std::string(word.begin(), end), " was not expected");
  }
  if (word.starts_with('-')) return concat("the option ", word.substr(0, 2), " was not expected");
  const auto place = std::ranges::find(arguments.rbegin(), arguments.rend() - 1, word);
  std::vector<std::string> commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
  const auto meant = app.get_subcommands().empty() ? nearest(word, commands) : std::nullopt;
  return concat("argument ", arguments.rend() - place - 1, " was not expected",
                meant ? concat(". The nearest command is ", *meant) : "");
}

/// Adds a subcommand, which ends the process once the command line is parsed. Returns it with the
/// options that its flags are to fill.
template <class Options>
std::pair<CLI::App*, Options*> add(CLI::App& app, const Invocation& invocation,
                                   int (*run)(const Options&), const char* name,
                                   const char* summary, const std::string& footer) {
  const auto options = std::make_shared<Options>();
  static_cast<Invocation&>(*options) = invocation;
  CLI::App* command = app.add_subcommand(name, summary);
  // The library's formatter would wrap the footer's lines.
  command->formatter_fn(
      [footer](const CLI::App* shown, const std::string& path, CLI::AppFormatMode mode) {
        return CLI::Formatter().make_help(shown, path, mode) +
               (mode == CLI::AppFormatMode::Sub ? "" : "\n" + footer);
      });
  command->callback([run, options] { exit_now(run(*options)); });
  return {command, options.get()};
}

void add_launch_flags(CLI::App* command, LaunchOptions& options) {
  command
      ->add_option("--nproc,--nproc-per-node,--nproc_per_node", options.nproc,
                   "Start this many ranks on this machine")
      ->check(CLI::Range(1, kMostRanksOnAMachine));
  command
      ->add_option("--nnodes", options.nnodes,
                   "The machines of the run, which each get this command")
      ->check(CLI::Range(1, 1 << 16));
  command->add_option("--node-rank,--node_rank", options.node_rank,
                      "This machine's number, from 0");
  command->add_option("--master-addr,--master_addr", options.master.address,
                      "The machine with rank 0");
  command
      ->add_option("--master-port,--master_port", options.master.port,
                   "Where the ranks meet on it [29500]")
      ->check(CLI::Range(1, 65535));
}

void add_force_flag(CLI::App& command, bool& force) {
  command.add_flag("--force", force, "Replace files that are not an earlier output of meshtrain");
}

void add_check(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_check, "check",
          "Test this machine or cluster: kernels, layouts, checkpoints, ranks and links",
          "Examples:\n  meshtrain check --nproc 8\n  srun --ntasks-per-node 8 meshtrain check "
          "--json\n\n"
          "It needs no files, and exits with 1 if anything fails. --job.device=cpu checks the CPU\n"
          "of a machine that has GPUs.\n");
  add_launch_flags(command, *options);
  command
      ->add_option("--folder", options->folder,
                   "Where to try a checkpoint [the temporary folder; on several machines, the "
                   "current one]")
      ->check(local_path("--folder"))
      ->check(CLI::ExistingDirectory);
  command->add_flag("--json", options->json, "Print the result as JSON");
}

void add_train(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_train, "train", "Train a model, or resume its run",
          "Example:\n  meshtrain train configs/demo.toml --nproc 4 "
          "--job.dump_folder=outputs/tp \\\n    --parallelism.tensor_parallel_degree=2\n\n"
          "Each key of the config is also an option:\n" +
              job::key_help(invocation.registry));
  CLI::Option* config = command->add_option("config", options->config, "A TOML file")
                            ->check(local_path("the config"));
  CLI::Option* repeat =
      command
          ->add_option("--repeat", options->repeat,
                       "In place of a config, go through this run's launches again, into "
                       "--job.dump_folder")
          ->check(local_path("--repeat"))
          ->excludes(config);
  command->add_option(kRepeatPartFlag, options->repeat_part)->needs(repeat)->group("");
  add_launch_flags(command, *options);
  command
      ->add_option("--max-restarts,--max_restarts", options->max_restarts,
                   "After a failure, start the ranks again from the newest checkpoint, up to "
                   "this many times in a row")
      ->check(CLI::Range(0, 1 << 30))
      ->excludes(repeat);
  command
      ->add_flag_callback(
          "--help-markdown",
          [] {
            std::cout << job::key_reference();
            throw CLI::Success();
          },
          "Print the config's keys as Markdown")
      ->trigger_on_parse();
}

void add_compare(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_compare, "compare",
          "Compare or rank runs, draw one, or race a config on several layouts",
          "Examples:\n  meshtrain compare outputs/a outputs/b --html compare.html\n"
          "  meshtrain compare configs/compare.toml --layout fsdp=4 --layout fsdp=2,tp=2\n"
          "  meshtrain compare configs/compare.toml --search --nproc 4\n\n"
          "It exits with 1 if a run differs from the first by more than the tolerance, or ends "
          "early,\nand with 3 if a layout fails. With a config, it takes that config's keys as "
          "options.\n");
  command
      ->add_option(
          "runs", options->runs,
          "Dump folders, metrics files or checkpoints; with --layout or --search, a config")
      ->required()
      ->check(local_path("a run to compare"));
  command
      ->add_option("--layout", options->layouts,
                   "Degrees of pp, ddp, fsdp, cp, tp, ep and etp, and any keys for this layout "
                   "alone, as in pp=2,training.local_batch_size=8")
      ->allow_extra_args(false);
  command->add_flag("--search", options->search,
                    "Time the planner's best few layouts of the ranks, and print the flags of "
                    "the fastest");
  add_launch_flags(command, *options);
  command->add_option("--tolerance", options->tolerance,
                      "For the loss (absolute) and the gradient norm (relative) [1e-4; 5e-3 with "
                      "experts; 0.05 in bfloat16]");
  command->add_option("--html", options->html, "Also write a page with charts")
      ->check(local_path("--html"));
  add_force_flag(*command, options->force);
  command->add_flag("--json", options->json, "Print the result as JSON");
}

void add_plan(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_plan, "plan",
          "Estimate a run's memory, traffic, speed and cost, without running it",
          "Examples:\n  meshtrain plan configs/llama3_8b.toml --world-size 8 --device h100\n"
          "  meshtrain plan configs/llama3_70b.toml --world-size 256 --device h100 --search\n\n"
          "It takes the config's keys as options, as `train` does.\n");
  command->option_defaults()->always_capture_default();
  command->add_option("config", options->config, "A TOML file")
      ->required()
      ->check(local_path("the config"));
  command
      ->add_option("--world-size,--world_size", options->world_size,
                   "The number of ranks; by default the fewest that the config's degrees allow")
      ->check(CLI::Range(1, 1 << 20));
  command->add_option(
      "--device", options->device,
      "cpu (this machine), a100, h100, h200 and so on; auto is what `train` would take here");
  command
      ->add_option("--gpus-per-machine,--gpus_per_machine", options->gpus_per_machine,
                   "Those that share the fast links")
      ->check(CLI::Range(1, 1024));
  command
      ->add_option(
          "--calibrate", options->calibration,
          "The output of `meshtrain check --json`, or of `meshtrain compare CONFIG --search "
          "--json`, on your machines")
      ->check(local_path("--calibrate"));
  CLI::Option* search =
      command->add_flag("--search", options->search,
                        "Find the fastest layout, local batch, pipeline schedule and activation "
                        "checkpointing for the run's global batch, and print their flags");
  command
      ->add_flag("--any-batch,--any_batch", options->any_batch,
                 "Let the search change the global batch too, which gives another run")
      ->needs(search);
  command->add_flag("--json", options->json, "Print the result as JSON");
}

void add_document_flags(CLI::App& command, DocumentFlags& flags,
                        const std::string& default_tokenizer) {
  command.add_option(
      "--tokenizer", flags.tokenizer,
      "A sentencepiece model, a tokenizer.json, or a folder with one [" + default_tokenizer + "]");
  command
      .add_option("--text-field,--text_field", flags.text_field,
                  "The field or column that holds a document, as text or as token ids")
      ->each([&flags](const std::string&) { flags.text_field_is_given = true; })
      ->capture_default_str();
  command
      .add_option("--table-quoting,--table_quoting", flags.table_quoting,
                  "How a CSV or TSV file writes a quotation mark inside a field")
      ->check(CLI::IsMember({"auto", "doubled", "backslash", "none"}))
      ->capture_default_str();
  command.add_flag("--skip-bad-documents,--skip_bad_documents", flags.skip_bad_documents,
                   "Count a document that cannot be read and go on");
  command.add_flag("--parse-special-tokens,--parse_special_tokens", flags.parse_special_tokens,
                   "A special token that a document spells out becomes that token");
}

void add_tokenize(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_tokenize, "tokenize", "Turn documents into a file of token ids",
          "Examples:\n  meshtrain tokenize c4/en --output c4.bin --tokenizer gpt2/tokenizer.json\n"
          "  meshtrain tokenize 'books/**/*.txt' --output books.bin --train-vocab 8000\n");
  command
      ->add_option("inputs", options->inputs,
                   "Files, folders or globs of text, JSON, CSV, Parquet or Arrow")
      ->required();
  command->add_option("--output,-o", options->output, "The .bin to write")->required();
  add_document_flags(*command, *options, "bytes");
  command
      ->add_option("--train-vocab,--train_vocab", options->train_vocab,
                   "First train a sentencepiece model of this many tokens")
      ->check(CLI::Range(1, 1 << 24))
      ->excludes("--tokenizer");
  command->add_option("--threads", options->threads, "The output does not depend on it [all cores]")
      ->check(CLI::Range(1, 1024));
  command
      ->add_option("--eos-id,--eos_id", options->eos_id,
                   "The token to put after each document [the tokenizer's]")
      ->check(CLI::Range(0, 1 << 24));
  add_force_flag(*command, options->force);
}

void add_eval(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_eval, "eval",
          "Measure a model's loss, or its accuracy on a multiple-choice task",
          "Examples:\n  meshtrain eval outputs/demo --data held-out.jsonl\n"
          "  meshtrain eval SmolLM2-135M --choices hellaswag_val.jsonl --layout fsdp=2,tp=3\n\n"
          "It takes the keys of [parallelism], [comm] and [debug], and job.device, as options.\n");
  command->add_option("checkpoint", options->checkpoint, kWeightsHelp)->required();
  command->add_option("--data", options->data,
                      "A file, a folder or a glob of documents or of token files");
  command->add_option("--choices", options->choices,
                      "Questions: JSON Lines with context, choices and label, or HellaSwag, ARC, "
                      "PIQA or MMLU as downloaded");
  add_launch_flags(command, *options);
  command->add_option("--layout", options->layout,
                      "Degrees of pp, ddp, fsdp, cp, tp, ep and etp [fsdp over all ranks]");
  command->add_option("--dtype", options->dtype, "What to compute in")
      ->check(CLI::IsMember({"float32", "bfloat16"}))
      ->capture_default_str();
  command
      ->add_option("--seq-len,--seq_len", options->seq_len,
                   "A sample's tokens [the run's validation.seq_len if it validated, else its "
                   "training.seq_len]. "
                   "With --choices, the longest input [the model's context]")
      ->check(CLI::Range(1, 1 << 24));
  command->add_option("--samples", options->samples, "Take only this many, from the start")
      ->check(CLI::Range(1, 1 << 30));
  add_document_flags(*command, *options, "the checkpoint's");
  command
      ->add_option("--token-dtype,--token_dtype", options->token_dtype,
                   "The type of the ids in a raw .bin")
      ->check(CLI::IsMember({"auto", "uint16", "uint32", "int32", "int64"}));
  command->add_option("--token-cache,--token_cache", options->token_cache,
                      "As training.token_cache");
  command->add_flag("--json", options->json, "Print the result as JSON");
}

void add_inspect(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] = add(app, invocation, run_inspect, "inspect",
                                      "Show a checkpoint's step, mesh, config and tensors",
                                      "Example:\n  meshtrain inspect outputs/demo --verify\n");
  command->add_option("checkpoint", options->checkpoint, kCheckpointHelp)
      ->required()
      ->check(local_path("the checkpoint"));
  command->add_flag("--verify", options->verify, "Check every hash, and exit 1 on damage");
}

void add_samples(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] = add(app, invocation, run_samples, "samples",
                                      "Show the samples of a step, with their sources and text",
                                      "Example:\n  meshtrain samples outputs/demo --step 120\n");
  command->add_option("run", options->run, "A dump folder, or a step-N folder")->required();
  command->add_option("--step", options->step, "One that is done or still to come")
      ->required()
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 53));
  command->add_flag("--json", options->json, "Print the ids too, as JSON");
}

void add_export(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_export, "export", "Write a checkpoint as a Hugging Face model",
          "Example:\n  meshtrain export outputs/demo my-model --dtype bfloat16\n");
  command->add_option("checkpoint", options->checkpoint, kCheckpointHelp)->required();
  command->add_option("dir", options->folder, "The folder to write")->required();
  command->add_option("--average", options->average,
                      "Write the mean of the first checkpoint and these. Each counts once");
  command->add_option("--dtype", options->dtype, "float32, bfloat16 or float16")
      ->capture_default_str();
  command
      ->add_option("--max-shard-size,--max_shard_size", options->max_shard_size,
                   "Of one safetensors file [5GB]")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  add_force_flag(*command, options->force);
}

void add_generate(CLI::App& app, const Invocation& invocation) {
  const auto [command, options] =
      add(app, invocation, run_generate, "generate", "Sample text from a model",
          "Example:\n  meshtrain generate outputs/demo --prompt \"The \" "
          "--temperature 0.7 --seed 1\n");
  command->option_defaults()->always_capture_default();
  command->add_option("checkpoint", options->checkpoint, kWeightsHelp)->required();
  CLI::Option* prompt = command->add_option(
      "--prompt", options->prompt, "The text to continue. Special tokens in it are tokens");
  command
      ->add_option("--prompt-ids,--prompt_ids", options->prompt_ids,
                   "The prompt as ids, with commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->excludes(prompt);
  command->add_option("--tokenizer", options->tokenizer,
                      "A sentencepiece model or a tokenizer.json [the checkpoint's]");
  command
      ->add_option("--max-new-tokens,--max_new_tokens", options->max_new_tokens,
                   "It also stops at an end token")
      ->check(CLI::Range(0, 1 << 24));
  command
      ->add_option("--temperature", options->sampling.temperature,
                   "0 always takes the likeliest token")
      ->check(CLI::Range(0.0, 1000.0));
  command
      ->add_option("--top-p,--top_p", options->sampling.top_p,
                   "Draw from the likeliest tokens up to this sum")
      ->check(CLI::Range(0.0, 1.0));
  command->add_option("--seed", options->seed, "The same seed gives the same text");
  CLI::Option* json =
      command->add_flag("--json", options->json, "Print the text and the ids as JSON");
  command->add_flag("--logits", options->logits, "Add the logits that follow each id but the last")
      ->needs(json);
}

int parse_and_run(Invocation invocation) {
  std::vector<std::string> arguments(invocation.command_line.begin() + 1,
                                     invocation.command_line.end());
  constexpr std::array kWithKeys{"train", "compare", "plan", "check", "eval"};
  if (!arguments.empty() && std::ranges::count(kWithKeys, arguments[0]) > 0)
    invocation.overrides = job::extract_overrides(arguments, invocation.registry);
  CLI::App app("meshtrain pretrains language models, with the same result on any mesh.",
               "meshtrain");
  app.set_version_flag("--version", "meshtrain " + version());
  app.require_subcommand(0, 1);
  for (const auto add_command : {add_train, add_check, add_compare, add_plan, add_tokenize,
                                 add_inspect, add_samples, add_eval, add_export, add_generate})
    add_command(app, invocation);
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    const auto chosen = app.get_subcommands();
    const bool is_unexpected = dynamic_cast<const CLI::ExtrasError*>(&error) != nullptr;
    throw InputError(
        is_unexpected ? describe_unexpected(app, invocation.command_line) : error.what(),
        ". See `meshtrain ", chosen.empty() ? "" : chosen[0]->get_name() + " ", "--help`");
  }
  // A subcommand does not return, so none was given.
  std::cerr << app.help();
  return kRefused;
}

}  // namespace

void run_command_line(int argc, char** argv, const job::Registry& registry) {
  // A limit on file size then fails the write, which is reported, and does not kill the process.
  std::signal(SIGXFSZ, SIG_IGN);
  device::start_thread_runtime();
  try {
    exit_now(parse_and_run({.registry = job::Registry::built_in().with(registry),
                            .command_line = {argv, argv + argc}}));
  } catch (const std::exception& error) {
    exit_now(report_error(error));
  }
}

}  // namespace meshtrain::app
