#include "checkpoint/writer.h"

#include <algorithm>
#include <iomanip>

#include "checkpoint/hdf5.h"
#include "checkpoint/index.h"
#include "io/hash.h"

namespace meshtrain::checkpoint {
namespace {

constexpr int64_t kBlockBytes = int64_t{1} << 20;

int64_t rows_per_block(const at::Tensor& values) {
  const auto row_bytes = static_cast<int64_t>(values.nbytes()) / values.size(0);
  return std::clamp<int64_t>(kBlockBytes / row_bytes, 1, values.size(0));
}

/// Creates a shard file with space reserved for each part, but no data yet. Returns its manifest.
Manifest lay_out_shard(const io::Path& path, const std::vector<Part>& parts) {
  const std::string name = path.filename().string();
  Manifest manifest;
  Hdf5File file = Hdf5File::create(path);
  int64_t hashes = 0;
  for (const Part& part : parts) {
    const c10::ScalarType dtype = part.values.scalar_type();
    const Piece piece{.file = name,
                      .box = part.box,
                      .byte_offset = file.reserve(part.name, part.box.size, dtype),
                      .rows_per_block = rows_per_block(part.values),
                      .first_hash = hashes};
    hashes += piece.block_count();
    manifest.tensors[part.name] = {.shape = part.shape, .dtype = dtype, .pieces = {piece}};
  }
  manifest.files[name].hashes_offset = file.reserve("block_hashes", {hashes}, c10::kUInt64);
  file.close();
  return manifest;
}

Manifest write_shard(const io::Path& path, const std::vector<Part>& parts) {
  if (parts.empty()) return {};
  Manifest manifest = lay_out_shard(path, parts);
  const io::File file = io::File::update(path);
  std::vector<uint64_t> hashes;
  for (const Part& part : parts) {
    const Piece& piece = manifest.tensors.at(part.name).pieces.front();
    int64_t offset = piece.byte_offset;
    for (const at::Tensor& rows : part.values.split(piece.rows_per_block)) {
      const at::Tensor block = rows.cpu().contiguous();
      const std::string_view bytes(static_cast<const char*>(block.data_ptr()), block.nbytes());
      hashes.push_back(io::hash(bytes));
      file.write(offset, bytes);
      offset += std::ssize(bytes);
    }
    if (offset - piece.byte_offset >= kBlockBytes) {
      file.start_writeback(piece.byte_offset, offset - piece.byte_offset);
    }
  }
  auto& [name, entry] = *manifest.files.begin();
  file.write(entry.hashes_offset,
             {reinterpret_cast<const char*>(hashes.data()), hashes.size() * sizeof(uint64_t)});
  entry.size = file.size();
  entry.frame_hash = hash_frame(file, manifest.piece_ranges().at(name));
  file.sync();
  return manifest;
}

void finish_draft(const io::Path& draft, const Snapshot& snapshot,
                  const std::vector<std::string>& shards) {
  Manifest manifest{.run = snapshot.run};
  for (const std::string& shard : shards) manifest.merge(Manifest::from_json(shard, draft));
  check_coverage(manifest, draft);
  for (const auto& [name, contents] : snapshot.attachments) {
    io::replace_file(draft / name, contents);
    manifest.files[name] = {.size = std::ssize(contents), .frame_hash = io::hash(contents)};
  }
  write_index(draft, manifest);
}

/// Runs `work` on each rank. Returns all results on rank 0, or throws the first failure on all.
std::vector<std::string> together(const parallel::Group& group,
                                  const std::function<std::string()>& work) {
  std::string own;
  try {
    own = "+" + work();
  } catch (const std::exception& error) {
    own = concat("-", error.what());
  }
  std::vector<std::string> results = group.collect(own);
  const auto failed = std::ranges::find(results, '-', [](const auto& result) { return result[0]; });
  const std::string failure = group.broadcast(failed == results.end() ? "" : *failed);
  if (!failure.empty()) throw Error(failure.substr(1));
  for (std::string& result : results) result.erase(0, 1);
  return results;
}

}  // namespace

std::vector<Part> share_of(const parallel::StateDict& state) {
  std::vector<Part> parts;
  for (const auto& [name, tensor] : state) {
    if (tensor.local().numel() == 0) continue;
    // Replicas split the rows in whole blocks. Their order is rotated by a hash of the name, so
    // that small tensors do not all go to the same rank.
    const int64_t replicas = tensor.spec().replica_count();
    const auto first_replica = static_cast<int64_t>(io::hash(name) % replicas);
    const int64_t turn = (tensor.spec().replica_index(tensor.rank()) + first_replica) % replicas;
    const int64_t rows = tensor.local().size(0);
    const int64_t block_rows = rows_per_block(tensor.local());
    const int64_t blocks = (rows + block_rows - 1) / block_rows;
    const int64_t begin = blocks * turn / replicas * block_rows;
    const int64_t end = std::min(rows, blocks * (turn + 1) / replicas * block_rows);
    if (begin >= end) continue;
    parallel::Box box = tensor.box();
    box.offset[0] += begin;
    box.size[0] = end - begin;
    parts.push_back({.name = name,
                     .shape = tensor.spec().shape(),
                     .box = box,
                     .values = tensor.local().slice(0, begin, end)});
  }
  return parts;
}

void write_checkpoint(const parallel::Group& group, const CheckpointFolder& folder,
                      const Snapshot& snapshot) {
  const auto on_first_rank = [&](const std::function<void()>& work) {
    together(group, [&] {
      if (group.rank() == 0) work();
      return std::string();
    });
  };
  try {
    on_first_rank([&] { folder.start_draft(); });
    const std::vector<std::string> shards = together(group, [&] {
      const auto name = concat("shard-", std::setfill('0'), std::setw(5), group.rank(), ".h5");
      return write_shard(folder.draft() / name, snapshot.parts).to_json();
    });
    on_first_rank([&] {
      finish_draft(folder.draft(), snapshot, shards);
      folder.publish_draft(snapshot.run.step);
    });
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    // One rank's exit ends the whole job, so all wait until the draft's disk space is freed.
    on_first_rank([&] { folder.discard_draft(); });
    throw Error("the checkpoint of step ", snapshot.run.step, " was not saved: ", error.what(),
                ". Earlier checkpoints are unharmed");
  }
}

}  // namespace meshtrain::checkpoint
