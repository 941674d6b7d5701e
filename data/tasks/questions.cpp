#include "data/tasks/questions.h"

#include <algorithm>
#include <iterator>

#include "data/documents/documents.h"
#include "data/documents/records.h"
#include "data/inputs.h"
#include "data/utf8.h"
#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

namespace fs = std::filesystem;
using io::Json;
using Texts = std::vector<std::string>;

/// The test splits of HellaSwag and PIQA are published without their answers.
class Unlabelled : public InputError {
 public:
  using InputError::InputError;

  bool is_first = false;  ///< or else the split has labels, and this record is at fault
};

/// A record's fields, with errors that name its place.
class Fields {
 public:
  Fields(const Json& record, const std::string& place) : record_(&record), place_(&place) {}

  [[nodiscard]] bool has(const char* name) const { return record_->contains(name); }
  [[nodiscard]] const Json& at(const char* name) const {
    if (!has(name)) throw InputError(*place_, " has no \"", name, "\"");
    return record_->at(name);
  }
  [[nodiscard]] Fields inner(const Json& value) const { return {value, *place_}; }

  [[nodiscard]] std::string text(const char* name) const {
    if (!at(name).is_string()) throw InputError(*place_, ": \"", name, "\" must be a string");
    return at(name);
  }

  [[nodiscard]] Texts texts(const char* name) const {
    const Json& list = at(name);
    if (!list.is_array() || list.empty() || !std::ranges::all_of(list, &Json::is_string))
      throw InputError(*place_, ": \"", name, "\" must be a list of strings");
    return list;
  }

  /// An index, as a number or as text, or one of `names`.
  [[nodiscard]] int64_t label(const char* name, size_t choices, const Texts& names = {}) const {
    const Json value = record_->value(name, Json());
    const std::string spelled = value.is_string() ? value.get<std::string>() : value.dump();
    if (value.is_null() || spelled.empty() || spelled == "-1") {
      throw Unlabelled(*place_, " has no answer in \"", name,
                       "\". A test split may come without; take the validation split");
    }
    if (const auto named = std::ranges::find(names, spelled); named != names.end())
      return named - names.begin();
    for (size_t index = 0; index < choices; ++index) {
      if (spelled == std::to_string(index) || value == index) return static_cast<int64_t>(index);
    }
    throw InputError(*place_, ": \"", name, "\" is ", first_piece(spelled, 40),
                     "; it must be the index of a choice, from 0 to ", choices - 1);
  }

 private:
  const Json* record_;
  const std::string* place_;
};

/// Takes out WikiHow's bracketed marks.
std::string cleaned_hellaswag(std::string_view raw) {
  std::string text = replaced(stripped(raw), " [title]", ". ");
  for (size_t open = text.find('['); open != std::string::npos; open = text.find('[', open)) {
    const size_t close = text.find_first_of("]\n", open);
    if (close == std::string::npos) break;
    if (text[close] == ']') {
      text.erase(open, close + 1 - open);
    } else {
      open = close;
    }
  }
  return replaced(text, "  ", " ");
}

Question of_hellaswag(const Fields& fields) {
  Question question{
      .context = cleaned_hellaswag(concat(fields.text("activity_label"), ": ", fields.text("ctx_a"),
                                          " ", capitalized(fields.text("ctx_b"))))};
  for (const std::string& ending : fields.texts("endings"))
    question.choices.push_back(cleaned_hellaswag(ending));
  question.label = fields.label("label", question.choices.size());
  return question;
}

std::string asked(const std::string& question) { return "Question: " + question + "\nAnswer:"; }

/// The Hub's files have two lists, and the original ones a list of pairs inside the question.
Question of_arc(const Fields& fields) {
  Question question;
  Texts names;
  if (fields.at("question").is_object()) {
    const Fields inner = fields.inner(fields.at("question"));
    question.context = asked(inner.text("stem"));
    for (const Json& choice : inner.at("choices")) {
      question.choices.push_back(fields.inner(choice).text("text"));
      names.push_back(fields.inner(choice).text("label"));
    }
  } else {
    question.context = asked(fields.text("question"));
    question.choices = fields.inner(fields.at("choices")).texts("text");
    names = fields.inner(fields.at("choices")).texts("label");
  }
  question.label = fields.label("answerKey", question.choices.size(), names);
  return question;
}

Question of_mmlu(const std::string& subject, const std::string& text, const Texts& options) {
  Question question;
  if (!subject.empty()) {
    question.context = concat("The following are multiple choice questions (with answers) about ",
                              replaced(subject, "_", " "), ".\n\n");
  }
  question.context += stripped(text);
  for (const std::string& option : options) {
    question.choices.emplace_back(1, static_cast<char>('A' + (question.choices.size() % 26)));
    question.context += concat("\n", question.choices.back(), ". ", option);
  }
  question.context += "\nAnswer:";
  return question;
}

/// The original MMLU has a file for each subject and split, such as world_religions_test.csv.
Question of_mmlu_row(const Fields& fields, const io::Path& file) {
  const std::string name = file.filename();
  Question question =
      of_mmlu(name.substr(0, std::min(name.rfind('_'), name.find('.'))), fields.text("f0"),
              {fields.text("f1"), fields.text("f2"), fields.text("f3"), fields.text("f4")});
  question.label = fields.label("f5", question.choices.size(), question.choices);
  return question;
}

Question question_of(const Json& record, const std::string& place, const io::Path& file) {
  if (!record.is_object()) throw InputError(place, " is not a JSON object");
  const Fields fields(record, place);
  if (fields.has("context")) {
    const Texts choices = fields.texts("choices");
    return {.context = fields.text("context"),
            .choices = choices,
            .label = fields.label("label", choices.size()),
            .always_adds_space = false};
  }
  if (fields.has("endings")) return of_hellaswag(fields);
  if (fields.has("answerKey")) return of_arc(fields);
  if (fields.has("goal")) {
    return {asked(fields.text("goal")),
            {fields.text("sol1"), fields.text("sol2")},
            fields.label("label", 2)};
  }
  if (fields.has("f5") && !fields.has("f6")) return of_mmlu_row(fields, file);
  if (!fields.has("question") || !fields.has("answer")) {
    throw InputError(place, R"( has no "context". A question has "context", "choices" and "label")",
                     ", or is a record of HellaSwag, ARC, PIQA or MMLU");
  }
  Question question = of_mmlu(fields.has("subject") ? fields.text("subject") : "",
                              fields.text("question"), fields.texts("choices"));
  question.label = fields.label("answer", question.choices.size(), question.choices);
  return question;
}

/// PIQA's valid.jsonl has its labels beside it, in valid-labels.lst.
Texts labels_beside(const io::Path& file) {
  const io::Path list = file.parent_path() / (file.stem().string() + "-labels.lst");
  std::istringstream lines(fs::exists(list) ? io::read_file(list) : "");
  return {std::istream_iterator<std::string>(lines), {}};
}

Questions read_all(const std::vector<io::Path>& files) {
  Questions questions{.files = files};
  for (const io::Path& file : files) {
    const Texts labels = labels_beside(file);
    size_t number = 0;
    read_records(file, [&](Json record, const std::string& place) {
      if (number < labels.size() && record.is_object()) record.emplace("label", labels[number]);
      ++number;
      try {
        questions.all.push_back(question_of(record, place, file));
      } catch (Unlabelled& error) {
        error.is_first = questions.all.empty();
        throw;
      }
      Question& question = questions.all.back();
      question.place = place;
      if (question.label >= std::ssize(question.choices))
        throw InputError(place, " has fewer choices than labels");
    });
  }
  return questions;
}

/// Those that have one of the words in their path below the folder.
std::vector<io::Path> with_word(std::vector<io::Path> files, const io::Path& folder,
                                const Texts& words) {
  std::erase_if(files, [&](const io::Path& file) {
    std::string name = " " + lowercase(file.lexically_relative(folder).string()) + " ";
    std::ranges::replace_if(name, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
    return std::ranges::none_of(words, [&](const std::string& word) {
      return name.find(" " + word + " ") != std::string::npos;
    });
  });
  return files;
}

Questions read_folder(const io::Path& folder, std::vector<io::Path> files) {
  std::erase_if(files, std::not_fn(is_named_as_records));
  // ARC comes in two formats, and MMLU's auxiliary_train has a file named mc_test.csv.
  std::erase_if(files, [](io::Path file) {
    return io::has_extension(file, {".csv"}) && fs::exists(file.replace_extension(".jsonl"));
  });
  if (const auto training = with_word(files, folder, {"train"}); training.size() < files.size())
    std::erase_if(files,
                  [&](const io::Path& file) { return std::ranges::count(training, file) > 0; });
  // The Hub's MMLU has each subject by itself, and again in this folder.
  if (const auto joined = with_word(files, folder, {"all"});
      !joined.empty() && fs::is_directory(folder / "all"))
    files = joined;
  std::vector<io::Path> held_out = with_word(files, folder, {"validation", "valid", "val"});
  if (held_out.empty()) held_out = with_word(files, folder, {"dev"});
  const std::vector<io::Path> test = with_word(files, folder, {"test", "tests"});
  try {
    if (!test.empty()) return read_all(test);
  } catch (const Unlabelled& error) {
    if (held_out.empty() || !error.is_first) throw;
  }
  return read_all(held_out.empty() ? files : held_out);
}

}  // namespace

Questions read_questions(const std::string& path, const std::string& key) {
  const std::vector<io::Path> files = find_inputs(path);
  Questions questions = fs::is_directory(path) ? read_folder(path, files) : read_all(files);
  if (!questions.all.empty()) return questions;
  throw InputError(key, " is \"", path, "\", which ",
                   files.empty() && !fs::exists(path) ? "does not exist, and matches no file"
                                                      : "holds no questions");
}

}  // namespace meshtrain::data
