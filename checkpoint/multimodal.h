#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/reader.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/writer.h"

// A run from a multimodal folder trains the text model. The other tensors go from the folder
// through each checkpoint to the export as they are, so that the export needs only a checkpoint.
namespace meshtrain::checkpoint {

/// A checkpoint holds each of the other tensors flattened, under this prefix and its own name.
constexpr const char* kUntrainedPrefix = "untrained/";

/// Which tensors of a multimodal folder are not the text model's, and how it names those that are.
class MultimodalLayout {
 public:
  using Files = std::map<std::string, std::string>;  ///< as `Attachments::model`

  /// Returns nothing unless the folder is multimodal. It reads only headers.
  static std::optional<MultimodalLayout> of_folder(const io::Path& folder);
  /// Returns the layout of the folder that a run has imported, if that was multimodal.
  static std::optional<MultimodalLayout> of(const Files& attached);
  void attach_to(Files& attached) const;

  [[nodiscard]] bool is_untrained(const std::string& name) const { return shapes_.contains(name); }
  /// Returns the folder's name for a tensor that a folder of only the text model calls `name`.
  [[nodiscard]] std::string name_of(const std::string& name) const;

  // Each rank keeps about an equal share of the other tensors on the host, to write it to each
  // checkpoint. These two read the share of one rank.

  [[nodiscard]] std::vector<Part> read_share(const io::Path& folder, int rank, int ranks) const;
  [[nodiscard]] std::vector<Part> read_share(Reader& checkpoint, int rank, int ranks) const;

  /// Returns the other tensors for an export, each in its own dtype.
  [[nodiscard]] std::vector<TensorToWrite> tensors_of(Reader& checkpoint) const;

 private:
  [[nodiscard]] std::vector<Part> read_share(
      const std::function<at::Tensor(const std::string&)>& read, int rank, int ranks) const;

  std::string body_prefix_;  ///< It stands in the place of "model.".
  std::string head_prefix_;
  std::map<std::string, parallel::Shape> shapes_;
};

}  // namespace meshtrain::checkpoint
