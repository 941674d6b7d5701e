#include "data/tokenize.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "apps/train/commands.h"
#include "data/inputs.h"
#include "data/tokenizers/train_vocabulary.h"
#include "device/cpu.h"
#include "diagnostics/stopwatch.h"

namespace meshtrain::app {
namespace {

namespace fs = std::filesystem;

/// Token files are left out, since an earlier output may lie among the documents.
std::vector<io::Path> find_documents(const std::vector<std::string>& inputs) {
  std::vector<io::Path> all;
  for (const std::string& input : inputs) {
    std::vector<io::Path> files = data::find_inputs(input);
    if (std::erase_if(files, data::is_token_file) > 0 && files.empty()) {
      throw InputError(input, " holds token ids, not documents. Train on it as it is");
    }
    if (files.empty()) {
      throw InputError(input, fs::exists(input) ? " holds no documents"
                                                : " does not exist, and matches no file");
    }
    all.insert(all.end(), files.begin(), files.end());
  }
  return all;
}

void prepare_output(const io::Path& output) {
  if (!io::has_extension(output, {".bin"}) || fs::is_directory(output)) {
    throw InputError("--output is ", output, "; it must be a file whose name ends in .bin");
  }
  if (fs::exists(io::Path(output).replace_extension(".idx"))) {
    throw InputError("--output is ", output, ", which the .idx beside it makes a file of ",
                     "Megatron's. Choose another name");
  }
  const io::Path folder = fs::absolute(output).parent_path();
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  if (!fs::is_directory(folder) || ::access(folder.c_str(), W_OK) != 0) {
    throw InputError("--output is ", output, ", but ", folder.string(),
                     " is not a folder that can be written to");
  }
}

}  // namespace

int run_tokenize(const TokenizeOptions& options) {
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size then fails the write, which is reported
  const Log log = Log::console(true);
  const std::vector<io::Path> files = find_documents(options.inputs);
  prepare_output(options.output);
  const data::DocumentOptions documents{.text_field = options.text_field,
                                        .skip_bad = options.skip_bad_documents};
  data::TokenizerFiles tokenizer_files = options.tokenizer.empty()
                                             ? data::byte_tokenizer_files()
                                             : data::read_tokenizer_files(options.tokenizer);
  if (options.train_vocab) {
    log.info("training a vocabulary of ", with_commas(*options.train_vocab), " tokens");
    tokenizer_files = data::train_vocabulary(files, documents, *options.train_vocab);
  }
  const auto tokenizer = data::Tokenizer::load(tokenizer_files, options.tokenizer);

  const Stopwatch stopwatch;
  const data::TokenDescription written =
      data::tokenize(files, documents, *tokenizer, options.threads.value_or(device::usable_cores()),
                     options.output);
  const io::Path tokenizer_folder = data::tokenizer_folder_for(options.output);
  data::write_tokenizer_files(tokenizer_files, tokenizer_folder);
  if (written.counts.skipped > 0) log.warn(written.skipped_note());
  if (!written.eos_id && !written.bos_id && written.counts.documents > 1) {
    log.warn(options.tokenizer, " names no end token, so nothing parts the documents");
  }
  log.info("wrote ", options.output, " in ", fixed(stopwatch.seconds(), 1),
           " s: ", with_commas(written.tokens.value_or(0)), " tokens as ", written.type.name(),
           ", from ", counted(written.counts.documents, "document"));
  log.info("tokenizer: ", written.tokenizer, ", ", with_commas(written.vocab_size),
           " tokens, kept in ", tokenizer_folder.string());
  return 0;
}

}  // namespace meshtrain::app
