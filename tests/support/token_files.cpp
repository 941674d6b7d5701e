#include "tests/support/token_files.h"

#include <algorithm>

#include "diagnostics/text.h"

namespace meshtrain::test {

std::string little_endian(const Ids& ids, int bytes_each) {
  std::string bytes;
  for (const int64_t id : ids) bytes += bytes_of<int64_t>({id}).substr(0, bytes_each);
  return bytes;
}

std::string as_npy(const Ids& ids, const std::string& type, std::string shape) {
  if (shape.empty()) shape = concat("(", ids.size(), ",)");
  std::string dict =
      concat("{'descr': '", type, "', 'fortran_order': False, 'shape': ", shape, ", }");
  dict.resize(117, ' ');
  const int width = type[2] - '0';
  std::string values = little_endian(ids, width);
  for (auto id = values.begin(); type[0] == '>' && id != values.end(); id += width) {
    std::reverse(id, id + width);
  }
  return "\x93NUMPY" + little_endian({1, 118}, 2) + dict + "\n" + values;
}

std::string as_llm_c(const Ids& ids, int bytes_each) {
  Ids header = bytes_each == 2 ? Ids{20240520, 1} : Ids{20240801, 7};
  header.push_back(std::ssize(ids));
  header.resize(256);
  return little_endian(header, 4) + little_endian(ids, bytes_each);
}

std::string megatron_index(const std::vector<int32_t>& lengths, int type_code, int bytes_each) {
  Ids offsets;
  Ids documents{0};
  int64_t offset = 0;
  for (const int64_t length : lengths) {
    offsets.push_back(std::exchange(offset, offset + (length * bytes_each)));
    documents.push_back(std::ssize(offsets));
  }
  return "MMIDIDX" + little_endian({0}, 2) + little_endian({1}, 8) + little_endian({type_code}, 1) +
         little_endian({std::ssize(lengths), std::ssize(documents)}, 8) + bytes_of(lengths) +
         bytes_of(offsets) + bytes_of(documents);
}

std::vector<io::Path> in_every_format(const TempFolder& folder, const Ids& ids, int64_t largest) {
  const auto holds = [&](const std::string& type) {
    return type[2] == '8' || largest < int64_t{1} << ((8 * (type[2] - '0')) - (type[1] == 'i'));
  };
  std::vector<io::Path> paths;
  for (const std::string type : {"|u1", "|i1", "<u2", "<i2", ">u2", "<u4", "<i4", "<i8", "<u8"}) {
    if (!holds(type)) continue;
    paths.push_back(folder.write(concat("numpy", type, ".npy"), as_npy(ids, type)));
  }
  for (const int width : {2, 4}) {
    if (!holds(concat("<u", width))) continue;
    paths.push_back(folder.write(concat("raw", width, ".bin"), little_endian(ids, width)));
    paths.push_back(folder.write(concat("llmc", width, ".bin"), as_llm_c(ids, width)));
  }
  const auto count = static_cast<int32_t>(ids.size());
  for (const auto& [code, type] :
       {std::pair{1, "|u1"}, {2, "|i1"}, {3, "<i2"}, {4, "<i4"}, {5, "<i8"}, {8, "<u2"}}) {
    if (!holds(type)) continue;
    const int width = type[2] - '0';
    // With an empty document in the middle and at the end.
    io::replace_file(folder / concat("megatron", code, ".idx"),
                     megatron_index({3, 0, count - 3, 0}, code, width));
    paths.push_back(folder.write(concat("megatron", code, ".bin"), little_endian(ids, width)));
  }
  return paths;
}

Ids ids_of(const io::Path& path, int64_t vocab_size) {
  const data::TokenFile file(path, std::nullopt, vocab_size);
  Ids ids(file.size());
  file.read(0, ids);
  return ids;
}

}  // namespace meshtrain::test
